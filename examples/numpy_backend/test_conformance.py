from perceive_graph.conformance import attended_keys, check_attention, check_backend


def test_mask():
    check_backend("numpy")


def test_attention():
    check_backend("numpy_attention", attended_keys, blind_padding=True)


def test_path():
    check_attention("textbook")
