"""Runs calls on generated modules, in a process where some packages cannot be imported.

python standalone.py CALLS RESULTS BLOCKED...
"""

import subprocess
import sys
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location


def outcome(api, function, arguments, keywords):
    """What a call gives, as plain data: tensors, or the kind and the message of its refusal."""
    import torch

    try:
        if function == "attend":
            inputs = [each.clone().requires_grad_() for each in arguments]
            out = api.attend(*inputs, **keywords)
            return [out.detach(), *torch.autograd.grad(out.square().sum(), inputs)]
        result = getattr(api, function)(*arguments, **keywords)
    except (api.BindError, api.SpecError) as error:
        return f"{type(error).__name__}: {error.args[0]}"
    if isinstance(result, torch.Tensor):
        return [result]
    if function == "sparsity_map":
        return [*result.forward, *result.backward, result.query_columns, result.key_columns]
    size, _, queries, keys = result.shape
    item, query = torch.arange(size)[:, None, None], torch.arange(queries)[:, None]
    step = 1 + queries // 16
    seen = result.mask_mod(item, item, query[::step], torch.arange(keys))
    return [seen, *(each for each in result.as_tuple() if isinstance(each, torch.Tensor))]


def run_without(blocked, calls, folder):
    """`calls` are (module's path, function, arguments, keywords). Gives their outcomes."""
    import torch

    paths = folder / "calls.pt", folder / "results.pt"
    torch.save([(str(path), *rest) for path, *rest in calls], paths[0])
    command = [sys.executable, "-I", __file__, *paths, *blocked]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr[-4000:]
    return torch.load(paths[1])


def load(path):
    module = module_from_spec(spec_from_file_location("generated", path))
    module.__loader__.exec_module(module)
    return module


def main(calls, results, *blocked):
    assert not sys.modules.keys() & blocked
    sys.modules.update(dict.fromkeys(blocked))
    import torch

    torch.set_num_threads(1)
    api = cache(load)
    torch.save([outcome(api(path), *call) for path, *call in torch.load(calls)], results)


if __name__ == "__main__":
    main(*sys.argv[1:])
