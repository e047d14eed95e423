import pytest
import torch
from pretend_gpu import DEVICE, PretendGPU
from toy_tasks import SMALL, TOYS

import rnnkit
from rnnkit.network.devices import default_device


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:01", "mps", "cpu:1", ""])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(rnnkit.OptionError, match="must be cpu, cuda or cuda:N"):
        rnnkit.train("lm", ["a"], device=name)


def test_a_missing_gpu_is_named_before_the_data_is_read():
    with pytest.raises(rnnkit.OptionError, match=r"--device cuda:99 cannot be used: .*(without CUDA|GPU)"):
        rnnkit.train("lm", "no such file", device="cuda:99")


def scores_on_both(toy, device, path):
    """Trains on the device. Returns the score of the saved model on the CPU, and on the device."""
    model = rnnkit.train(toy.task, toy.data[:12], device=device, **SMALL | {"epochs": 1})
    assert not any(each.is_cuda for each in model.network.parameters())
    model.save(path)
    moved = rnnkit.load(path, device=device)
    assert all(each.is_cuda for each in moved.network.parameters())
    return [each.evaluate(toy.data[:12])[model.history.metric] for each in (rnnkit.load(path), moved)]


@pytest.mark.parametrize("name", TOYS)
def test_every_task_keeps_its_tensors_on_the_device(name, tmp_path, monkeypatch):
    for module in "training.distributed", "network.devices":
        monkeypatch.setattr(
            f"rnnkit.{module}.device_named", lambda name: DEVICE if name == "cuda" else torch.device(name)
        )
    with PretendGPU():
        on_cpu, on_device = scores_on_both(TOYS[name], "cuda", tmp_path / "model")
    assert on_device == pytest.approx(on_cpu, rel=1e-3, abs=1e-3)


def test_the_pretended_device_refuses_what_a_gpu_would():
    with PretendGPU(), DEVICE:
        ones = torch.ones(2)
        with pytest.raises(AssertionError, match="two devices"):
            ones + torch.from_numpy(ones.cpu().numpy())
        with pytest.raises(AssertionError, match="numpy"):
            (ones * 2).numpy()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", TOYS)
def test_a_model_trains_on_a_gpu_and_runs_anywhere(name, tmp_path):
    on_cpu, on_gpu = scores_on_both(TOYS[name], "cuda", tmp_path / "model")
    assert on_gpu == pytest.approx(on_cpu, rel=0.02, abs=0.02)


def test_convolutions_on_a_gpu_do_not_use_tf32():
    with default_device(DEVICE):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
