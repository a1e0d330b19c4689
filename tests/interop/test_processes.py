import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import safe_ops

from ..harness import BACKENDS, ROOT, needs_posix, python
from .networks import images, step


def test_threads_share_a_model(pair):
    def run(model):
        batches = [images() for _ in range(16)]
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda x: step(model, model, x), batches))

    assert_close(*pair(run))


def test_deepcopy_and_pickle(pair):
    def run(model):
        buffer = io.BytesIO()
        torch.save(copy.deepcopy(model), buffer)
        buffer.seek(0)
        loaded = torch.load(buffer, weights_only=False)
        return step(loaded, loaded, images())

    assert_close(*pair(run))


class Slopes(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        x = torch.tensor([-1.0, 1.0], requires_grad=True)
        return torch.autograd.grad((safe_ops.relu(x).add_(1) + x.relu().add_(1)).sum(), x)[0]


def patch_worker(worker_id):
    safe_ops.patch()


def load_slopes(method):
    safe_ops.patch()
    setup = patch_worker if method == "spawn" else None
    loader = DataLoader(
        Slopes(), num_workers=1, multiprocessing_context=method, worker_init_fn=setup
    )
    assert torch.cat(list(loader)).tolist() == [[0, 2]] * 2


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_posix), "spawn"])
def test_dataloader_workers(method):
    """Autograd refuses a forked child if its parent has run a backward beside any GPU."""
    code = f"from tests.interop.test_processes import load_slopes; load_slopes({method!r})"
    python(code=code, cwd=ROOT)


@pytest.mark.slow
def test_ddp_fsdp2_and_dtensor_on_two_gloo_processes(tmp_path):
    run = python(
        "-m",
        "tests.interop.distributed",
        tmp_path,
        cwd=ROOT,
        GLOO_SOCKET_IFNAME="lo",
        SAFE_OPS_BACKEND="cpp",
    )
    assert run.stdout.count("all checks hold") == 2


@needs_posix
@pytest.mark.parametrize("backend_name", sorted({BACKENDS[0], "torch"}))
def test_forked_child_uses_no_thread_where_stock_uses_none(backend_name):
    code = """
        import os, signal, torch, safe_ops
        torch.set_num_threads(2)
        pool, plane = safe_ops.convert(torch.nn.MaxPool2d(2)), torch.randn(1, 1, 512, 512)
        rows = torch.randn(2**13, 2)
        safe_ops.relu(plane).sum()  # The parent has started its threads.
        if not os.fork():
            signal.alarm(30)
            pool(plane.requires_grad_())
            safe_ops.scatter_onehot(rows)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    python(code=code, SAFE_OPS_BACKEND=backend_name)
