"""Two processes under torchrun. This file is also their program, so that all cases share their start."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from toy_tasks import DATA, SMALL, TASKS, TEXTS

import rnnkit
from rnnkit.batch import Batch, Rows
from rnnkit.network.base import Loss
from rnnkit.nn import AdamW, embedding_bag
from rnnkit.storage.schema import to_state
from rnnkit.training.checkpoint import Checkpoint, checksum
from rnnkit.training.distributed import ProcessGroup, restarts
from rnnkit.training.gradients import Gradients, SharedGradients, Signals

CASES = {name: (toy.task, toy.data, {}) for name, toy in TASKS.items()} | {
    "stream": ("lm", ["\n".join(TEXTS)], {"stream": True, "window": 5, "tied": True}),
    "single items": ("classify", DATA["classify"][:3], {"batch_tokens": 1}),
}
GROUPS = [[0, 1, 2, 3, 4], [5], [0, 5], [1, 1, 2]]


class Patchy(torch.nn.Module):
    """Only item 5 uses the `rare` parameters, and nothing uses `idle`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        for name in "weight", "table", "rare", "rare_too", "rare_table", "idle":
            self.register_parameter(name, torch.nn.Parameter(torch.randn(6, 3)))

    def forward(self, batch):
        items = torch.as_tensor(batch.inputs.values)
        total = (embedding_bag(self.table, items) @ self.weight.T).sin().sum()
        if 5 in items:
            total = total + (embedding_bag(self.rare_table, torch.tensor([2])) * self.rare * self.rare_too).sum()
        return Loss(total, len(items))


def gradients(processes):
    network, data, found = Patchy(), Batch(Rows.singles(np.arange(6)), {}), []
    step = (
        SharedGradients(data, network.forward, network, {"weight", "rare"}, processes)
        if processes
        else Gradients(data, network)
    )
    for group in GROUPS:
        loss, terms, scale, signals = step(
            np.array(group), lambda: Signals(0.5 * processes.rank if processes else 0.5, 0, 0)
        )
        own = {name: each.grad for name, each in network.named_parameters() if each.grad is not None}
        values = torch.cat([each.to_dense().ravel() * scale for each in own.values()]).tolist()
        found.append([{name: each.is_sparse for name, each in own.items()}, [loss, terms, *signals, *values]])
        network.zero_grad()
    return found


def summary(model):
    weights = checksum([each.numpy() for each in model.network.state_dict().values()])
    return [weights, checksum(to_state(model.task)), model.history.updates, model.history.best.score]


def stop_at_step_2(step, taken):
    def stopping(self, *args, **kwargs):
        taken.append(None)
        if len(taken) == 2:
            raise InterruptedError
        return step(self, *args, **kwargs)

    return stopping


def work(folder):
    processes = ProcessGroup.join("cpu")
    if not restarts():  # all that follows is the second attempt, which must not meet the first one's addresses
        processes.gathered(None)
        os._exit(1)
    found = {"gradients": gradients(processes)}
    for case, (task, data, options) in CASES.items():
        options = SMALL | {"epochs": 2} | options
        found[case] = summary(whole := rnnkit.train(task, data, **options))
        found[f"{case} validated"] = whole.evaluate(data)[whole.history.metric]
        options |= {
            "checkpoint": folder / f"{case} {processes.rank}",
            "resume": True,
        }  # as on machines that share no disk
        with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):  # noqa: PT012
            patch.setattr(Checkpoint, "due", processes.leads)
            patch.setattr(AdamW, "step", stop_at_step_2(AdamW.step, []))
            rnnkit.train(task, data, **options)
        found[f"{case} resumed"] = summary(rnnkit.train(task, data, **options))
    found["timed"] = summary(rnnkit.train("lm", TEXTS, **SMALL | {"epochs": 10**6, "minutes": 0.004, "quiet": False}))
    with pytest.raises(rnnkit.OptionError, match="process 1 differs from process 0: other training data"):
        rnnkit.train("lm", TEXTS[processes.rank :], **SMALL)
    if processes.leads:  # the other process waits elsewhere, as it would in a script with a process group of its own
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("rnnkit.training.distributed._JOIN_SECONDS", 0.1)
            found["alone"] = summary(rnnkit.train("lm", TEXTS, **SMALL))
    processes.gathered(None)
    found["together again"] = summary(rnnkit.train("lm", TEXTS, **SMALL))
    (folder / f"{processes.rank}.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    paths = os.pathsep.join([str(Path(__file__).parent.parent), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [*launch, "--nproc-per-node=2", "--max-restarts=1", __file__, folder],
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return folder, done.stderr, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_shards_give_the_gradient_of_the_whole_group(job):
    for (kinds, values), (expected_kinds, expected) in zip(job[2][1]["gradients"], gradients(None), strict=True):
        assert kinds == expected_kinds
        assert values == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_the_processes_end_with_one_model_also_after_a_restart(job, case):
    first, second = job[2]
    assert first[case] == second[case] == first[f"{case} resumed"] == second[f"{case} resumed"]


def test_shared_validation_scores_every_example(job):
    found = job[2][0]  # a set this small is its own validation data
    assert found["single items"][-1] == pytest.approx(found["single items validated"])


def test_the_processes_agree_when_the_time_is_up_and_one_reports(job):
    folder, printed, (first, second) = job
    assert first["timed"] == second["timed"]
    assert printed.count("the time was up") == 1
    assert "find_unused_parameters" not in printed
    assert (folder / "tag 0").exists()
    assert not (folder / "tag 1").exists()


def test_the_first_process_trains_alone_if_no_other_calls_train(job):
    _, printed, (first, second) = job
    assert printed.count("process 0 trains alone") == 1
    assert first["alone"][2] == rnnkit.train("lm", TEXTS, **SMALL).history.updates
    assert first["alone"] != first["together again"] == second["together again"]


@pytest.mark.parametrize(("count", "size"), [(0, 2), (1, 3), (7, 3), (8, 4)])
def test_shares_are_even_and_cover_everything(count, size):
    shares = [range(count)[ProcessGroup(rank, size, torch.device("cpu")).share(count)] for rank in range(size)]
    assert [number for share in shares for number in share] == list(range(count))
    assert len(shares[0]) == max(map(len, shares)) <= min(map(len, shares)) + 1


if __name__ == "__main__":
    work(Path(sys.argv[1]))
