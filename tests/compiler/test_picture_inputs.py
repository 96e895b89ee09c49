"""What `draw`, `table` and `save_masks` do with input that would give a wrong or a lost result."""

import pytest
from matplotlib.text import Text

import perceive_graph as pg

EQUAL_ATTRS = "{layout: [a: {attrs: ATTRS}], rules: [a sees a where key.x == query.x]}"


def test_a_diff_does_not_blame_the_rules_for_other_made_up_attrs():
    old, new = (pg.loads(EQUAL_ATTRS.replace("ATTRS", each)) for each in ("[x]", "{x: {max: 1}}"))
    texts = [each.get_text() for each in pg.draw(new, against=old).figure.findobj(Text)]
    assert not {"gained", "lost"} & set(texts)
    assert any(text.startswith("old, ") for text in texts)


@pytest.mark.parametrize("function", ["draw", "table"])
def test_specs_that_are_not_in_a_list_get_advice(function):
    with pytest.raises(pg.BindError, match="several specs go in one list"):
        getattr(pg, function)(pg.load("causal"), pg.load("gist"))


def test_arguments_of_the_wrong_type_are_refused():
    spec = pg.load("causal")
    with pytest.raises(pg.BindError, match=r"no item 0\.5"):
        pg.draw(spec.bind(text=2), item=0.5)
    with pytest.raises(pg.BindError, match="take a dict"):
        pg.table(spec, columns=[1])


def test_a_picture_does_not_take_a_folder_for_a_file(tmp_path):
    with pytest.raises(OSError, match="names a folder"):
        pg.draw(pg.load("causal")).save(f"{tmp_path}/out.svg/")


def test_a_mask_without_values_is_not_saved(tmp_path):
    with pytest.raises(pg.BindError, match="no values to save"):
        pg.save_masks(pg.dense(pg.load("causal").bind(text=2).to("meta")), tmp_path / "mask.pt")
