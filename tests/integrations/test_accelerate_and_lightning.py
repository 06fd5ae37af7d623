"""accelerate and Lightning with sharded experts, against the stock tools in one process."""

import csv
import inspect
import json
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import Touches, as_under_torchrun, load_benchmark, own_tokens, small_layer
from models import Model, batch, optimizer_for, task_loss, whole_state
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc
from moe_comm._util.writer_lock import WriterLock

accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("pytorch_lightning")
from pytorch_lightning.plugins.environments import TorchElasticEnvironment  # noqa: E402

from moe_comm._compat.accelerate import prepared  # noqa: E402
from moe_comm.integrations.accelerate import adapt  # noqa: E402
from moe_comm.integrations.lightning import ExpertParallelStrategy  # noqa: E402

pytestmark = pytest.mark.slow

PLACED = [[0, 2, 5, 7], [1, 3, 4, 6]]
CLOSE = {"rtol": 1e-3, "atol": 1e-5}


def own_batch(step):
    parts = range(dist.get_rank(), 4, dist.get_world_size()) if dist.is_initialized() else range(4)
    return tuple(map(torch.cat, zip(*(batch(step, part) for part in parts), strict=True)))


def mean_over_ranks(loss):
    loss = loss.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(loss.div_(dist.get_world_size()))
    return loss.item()


def accelerate_run(folder, resume=False, expert_parallel=None):
    with as_under_torchrun():
        accelerator, model, curve = accelerate.Accelerator(cpu=True), Model(seed=int(resume)), []
        if dist.is_initialized():
            adapt(accelerator)
            mc.parallelize(model, topology(expert_parallel), data_parallel=None)
        optimizer = optimizer_for(model)
        model, optimizer = accelerator.prepare(model, optimizer)
        accelerator.register_for_checkpointing(scheduler := torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5))
        if resume:
            accelerator.load_state(folder)
        for step in range(2 * resume, 5):
            inputs, targets = own_batch(step)
            accelerator.backward(loss := task_loss(model(inputs), targets))
            curve.append([mean_over_ranks(loss), accelerator.clip_grad_norm_(model.parameters(), 0.1).item()])
            optimizer.step(), optimizer.zero_grad(), scheduler.step()
            if step == 1:
                accelerator.save_state(folder)
        if dist.is_initialized():
            with pytest.raises(ValueError, match="leave norm_type out"):
                accelerator.clip_grad_norm_(model.parameters(), 0.1, norm_type=1)
    return curve, whole_state(model)


def test_accelerate_follows_one_process_and_resumes_under_another_layout(four_ranks, tmp_path):
    curve, state = accelerate_run(tmp_path / "alone")
    assert all(norm > 0.1 for _, norm in curve), "clipping should take part"
    assert_close(four_ranks.run(accelerate_run, tmp_path, expert_parallel=2)[-1], (curve, state), **CLOSE)
    assert_close(four_ranks.run(accelerate_run, tmp_path, resume=True)[-1], (curve[2:], state), **CLOSE)


def stock_save_is_refused(folder):
    with as_under_torchrun():
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(mc.parallelize(Model(), topology(), data_parallel=None))
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="save_checkpoint"):
                accelerator.save_state(folder)
        accelerator.state.distributed_type = accelerate.DistributedType.DEEPSPEED
        with pytest.raises(ValueError, match="DEEPSPEED would mix"):
            adapt(accelerator)
        accelerator.state._reset_state(True)


def test_accelerate_is_stopped_where_it_would_lose_experts(two_ranks, tmp_path):
    two_ranks.run(stock_save_is_refused, tmp_path)


class Registered:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def with_a_registered_object(folder):
    with as_under_torchrun():
        accelerator = adapt(accelerate.Accelerator(cpu=True))
        model = accelerator.prepare(mc.parallelize(Model(), topology(), data_parallel=None))
        accelerator.register_for_checkpointing(registered := Registered([p.detach() for p in model.parameters()]))
        with pytest.raises(mc.CheckpointError, match="Registered has copies of each rank's own experts"):
            accelerator.save_state(folder / "state")
        registered.state = Touches(marker := folder / f"marker {dist.get_rank()}")
        with warnings.catch_warnings(record=True, action="always") as caught:
            accelerator.save_state(folder / "state")
        assert any("weights_only=False" in str(each.message) for each in caught) == accelerator.is_main_process
        marker.unlink(missing_ok=True)
        dist.barrier()
        with pytest.raises(mc.CheckpointError, match=r"load_kwargs.*weights_only=False"):
            accelerator.load_state(folder / "state")
        assert not list(folder.glob("marker*"))
        dist.barrier()
        accelerator.load_state(folder / "state", load_kwargs={"weights_only": False})
        assert (folder / "marker 0").exists()
        accelerator.state._reset_state(True)


def test_accelerate_neither_mixes_averages_up_nor_runs_code(two_ranks, tmp_path):
    two_ranks.run(with_a_registered_object, tmp_path)


def saves_over_an_older_state(folder):
    def files():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and "lock" not in file.name}

    with as_under_torchrun():
        accelerator = adapt(accelerate.Accelerator(cpu=True))
        accelerator.prepare(mc.parallelize(Model(), topology(), data_parallel=None))
        accelerator.register_for_checkpointing(registered := Registered(1))
        accelerator.save_state(folder / "state")
        before, registered.state = files(), 2
        with mock.patch("os.fsync", side_effect=OSError("no room")), pytest.raises(mc.CheckpointError, match="no room"):
            accelerator.save_state(folder / "state")
        assert files() == before
        with pytest.raises(mc.CheckpointError, match="another job is writing to"):
            accelerator.save_state(folder / "busy")
        assert files() == before
        accelerator.state._reset_state(True)


def test_a_failed_save_of_accelerate_leaves_the_older_state_whole(two_ranks, tmp_path):
    with WriterLock(tmp_path / "busy"):
        two_ranks.run(saves_over_an_older_state, tmp_path)


class Task(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.net, self.curve = Model(seed), []

    def training_step(self, _):
        inputs, targets = own_batch(self.global_step)
        loss = task_loss(self.net(inputs), targets)
        self.curve.append(mean_over_ranks(loss))
        self.log("loss", loss, sync_dist=True)
        return loss

    def on_train_batch_end(self, *_):
        if not dist.is_initialized():  # With ranks, the strategy does this.
            mc.update_routers(self)

    def configure_optimizers(self):
        optimizer = optimizer_for(self)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def lightning_run(folder, resume=None, expert_parallel=None, note=None, **options):
    settings = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    if dist.is_initialized():
        strategy = ExpertParallelStrategy(expert_parallel, cluster_environment=TorchElasticEnvironment(), **options)
        settings |= {"strategy": strategy, "devices": dist.get_world_size()}
    keep_all = lightning.callbacks.ModelCheckpoint(folder / "all", "{epoch}", save_top_k=-1)
    keep_best = lightning.callbacks.ModelCheckpoint(folder / "best", monitor="loss", save_last=True)
    with as_under_torchrun(), mock.patch.dict("os.environ", GROUP_RANK="0"):
        trainer = lightning.Trainer(max_epochs=3, gradient_clip_val=0.1, callbacks=[keep_all, keep_best], **settings)
        task = Task(seed=int(resume is not None))
        if note is not None:
            task.on_save_checkpoint = lambda checkpoint: checkpoint.update(note=note(task))
        trainer.fit(task, [0, 1], ckpt_path=resume)
    if "placement" in options:
        assert task.net.blocks["0"].moe.experts.local_experts == PLACED[dist.get_rank() % 2]
    return task.curve, whole_state(task)


def test_lightning_follows_one_process_and_resumes_under_another_layout(four_ranks, tmp_path):
    curve, state = lightning_run(tmp_path / "alone")
    placement = mc.Placement({"blocks.0.moe": PLACED})
    assert_close(
        four_ranks.run(lightning_run, tmp_path, expert_parallel=2, placement=placement)[-1], (curve, state), **CLOSE
    )
    assert len(list((tmp_path / "best").iterdir())) == len(list((tmp_path / "alone/best").iterdir())) == 2
    resumed = four_ranks.run(lightning_run, tmp_path / "resumed", tmp_path / "all/epoch=0.ckpt")[-1]
    assert_close(resumed, (curve[2:], state), **CLOSE)
    mc.load_checkpoint(tmp_path / "best/last.ckpt", task := Task(seed=1))
    assert_close(whole_state(task), state, **CLOSE)


def lightning_with_notes(folder):
    with pytest.raises(mc.CheckpointError, match="copies of each rank's own experts"):
        lightning_run(folder / "average", note=lambda task: [p.detach() for p in task.parameters()])
    lightning_run(folder, note=lambda task: Registered())
    with pytest.raises(mc.CheckpointError, match=r"ExpertParallelStrategy\(weights_only=False\)"):
        lightning_run(folder / "resumed", folder / "all/epoch=1.ckpt")
    assert len(lightning_run(folder / "resumed", folder / "all/epoch=1.ckpt", weights_only=False)[0]) == 2


def test_lightning_neither_mixes_averages_up_nor_loads_objects_unasked(two_ranks, tmp_path):
    two_ranks.run(lightning_with_notes, tmp_path)


class BalancedTask(lightning.LightningModule):
    def __init__(self, updates_itself):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.updates_itself = small_layer(router={"bias_update_rate": 0.1}), updates_itself

    def training_step(self, number):
        return self.layer(own_tokens(12, 16, seed=int(number))).square().mean()

    def on_train_batch_end(self, outputs, batch, number):
        if self.updates_itself and number % 2:
            assert mc.update_routers(self)["layer.router"].sum() == 2 * 2 * 12 * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def lightning_updates_routers():
    plain = BalancedTask(updates_itself=False)
    mc.parallelize(plain, topology(), data_parallel=None)
    wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(plain), plain.configure_optimizers()
    plain.forward = plain.training_step
    for number in range(6):
        (wrapped(number) / 2).backward()
        if number % 2:
            optimizer.step(), optimizer.zero_grad(), mc.update_routers(plain)
    assert plain.layer.router.bias.any()
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    for updates_itself in (False, True):
        strategy = ExpertParallelStrategy(cluster_environment=TorchElasticEnvironment())
        with as_under_torchrun(), mock.patch.dict("os.environ", GROUP_RANK="0"):
            trainer = lightning.Trainer(
                strategy=strategy, devices=2, accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, **quiet
            )
            trainer.fit(task := BalancedTask(updates_itself), list(range(6)))
        assert_close(whole_state(task), whole_state(plain))


def test_lightning_updates_the_routers_once_a_step_even_if_a_hook_does_too(two_ranks):
    two_ranks.run(lightning_updates_routers)


class SparseAttentionTask(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mc.hf.convert(load_benchmark("shrinking").small_model("deepseek_v32")).train()

    def training_step(self, number):
        ids = (torch.arange(8)[None] + number + dist.get_rank()) % 16
        return self.net(ids, labels=ids).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def lightning_trains_beside_an_indexer():
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    strategy = ExpertParallelStrategy(cluster_environment=TorchElasticEnvironment())
    with as_under_torchrun(), mock.patch.dict("os.environ", GROUP_RANK="0"):
        trainer = lightning.Trainer(strategy=strategy, devices=2, accelerator="cpu", max_epochs=1, **quiet)
        trainer.fit(SparseAttentionTask(), [0, 1])
    return trainer.global_step


def test_lightning_does_not_wait_for_an_indexer(two_ranks):
    pytest.importorskip("transformers.models.deepseek_v32")
    assert two_ranks.run(lightning_trains_beside_an_indexer) == [2, 2]


class LoggingTask(BalancedTask):
    def training_step(self, number):
        self.log("number", float(number))
        self.trainer.should_stop = number == 9
        return super().training_step(number)

    def validation_step(self, number):
        self.layer(own_tokens(5, 16))


def lightning_logs(folder):
    quiet = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    logger = dist.get_rank() == 0 and lightning.loggers.CSVLogger(folder, version=0)
    steps = {"max_epochs": 1, "accumulate_grad_batches": 2, "log_every_n_steps": 2, "val_check_interval": 6}
    strategy = ExpertParallelStrategy(cluster_environment=TorchElasticEnvironment(), trace=folder / "trace")
    with as_under_torchrun(), mock.patch.dict("os.environ", GROUP_RANK="0"):
        trainer = lightning.Trainer(strategy=strategy, devices=2, accelerator="cpu", logger=logger, **quiet, **steps)
        trainer.fit(LoggingTask(updates_itself=False), list(range(20)), [0])


def test_lightning_logs_routing_health_and_records_a_trace_until_it_stops_early(two_ranks, tmp_path, command):
    two_ranks.run(lightning_logs, tmp_path)
    rows = list(csv.DictReader((tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines()))
    choices = {int(row["step"]): float(row["routing/layer/choices"]) for row in rows if row["routing/choices"]}
    assert choices == dict.fromkeys((1, 3), 2 * 4 * 12 * 2)
    assert choices.keys() <= {int(row["step"]) for row in rows if row["number"]}
    report = json.loads(command("report", tmp_path / "trace", "--json"))
    assert not report["partial"]
    assert report["steps"] - len(report["verdict"]["evaluation_steps"]) == 5


def lightning_resumes_with_a_trace(folder):
    quiet = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    for epochs, start in (1, None), (2, folder / "saved"):
        logger = lightning.loggers.CSVLogger(folder, version=epochs)
        strategy = ExpertParallelStrategy(cluster_environment=TorchElasticEnvironment(), trace=folder / "trace")
        options = {"max_epochs": epochs, "log_every_n_steps": 2, "logger": logger, **quiet}
        with as_under_torchrun(), mock.patch.dict("os.environ", GROUP_RANK="0"):
            trainer = lightning.Trainer(strategy=strategy, devices=2, accelerator="cpu", **options)
            trainer.fit(BalancedTask(updates_itself=False), list(range(3)), ckpt_path=start)
            trainer.save_checkpoint(folder / "saved")


def test_lightning_resumes_its_logs_and_keeps_the_earlier_trace(two_ranks, tmp_path, command):
    two_ranks.run(lightning_resumes_with_a_trace, tmp_path)
    rows = csv.DictReader((tmp_path / "lightning_logs/version_2/metrics.csv").read_text().splitlines())
    of_a_step = 2 * 12 * 2
    assert {int(row["step"]): float(row["routing/choices"]) for row in rows} == {3: of_a_step, 5: 2 * of_a_step}
    for trace in ("trace", "trace/earlier-1"):
        assert json.loads(command("report", tmp_path / trace, "--json"))["steps"] == 3


@pytest.mark.parametrize(("name", "other"), [("_models", "_optimizers"), ("_optimizers", "_models")])
def test_accelerate_still_saves_and_loads_by_its_private_lists_and_their_loss_is_an_error(name, other):
    for method in (accelerate.Accelerator.save_state, accelerate.Accelerator.load_state):
        assert f"self.{name}" in inspect.getsource(method)
    with pytest.raises(ImportError, match=rf"moe_comm needs Accelerator\.{name}"):
        prepared(type("Accelerator", (), {other: []})())
