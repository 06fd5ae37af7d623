"""Checkpoints on an object store, against a real S3 server on loopback. Nothing else takes a URL."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import small_layer, thorough
from jobs import Job, race, value_of, weights
from models import Model, optimizer_for, train, whole_state
from ranks import Ranks, topology
from torch.testing import assert_close

import moe_comm as mc
from moe_comm._util import urls
from moe_comm.checkpoint.reading import Checkpoint
from moe_comm.cli import main

KEY, SECRET = "made-up-key", "made-up-secret"
SERVICES = ("master", "volume", "filer", "s3")


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def store():
    return urls.located("s3://bucket").store


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Starts SeaweedFS, and gives this process the variables that lead to it. Other processes need them too."""
    s3fs = pytest.importorskip("s3fs")
    if shutil.which("weed") is None:
        pytest.skip("SeaweedFS's weed is not on the path")
    folder = tmp_path_factory.mktemp("seaweed")
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = [f"{service}.{kind}" for service in SERVICES for kind in ("port", "port.grpc")]
    ports = dict(zip(options, free_ports(len(options)), strict=True))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
    command += ["-s3.config=s3.json", "-s3.port.iceberg=0", "-master.peers=none", "-master.volumeSizeLimitMB=256"]
    command += ["-volume.max=50", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{option}={port}" for option, port in ports.items()]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    with (folder / "log").open("w") as log, mock.patch.dict(os.environ, variables):
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env={"PATH": os.environ["PATH"]})
        try:
            deadline = time.monotonic() + 120
            while not is_listening(ports["s3.port"]):
                assert server.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.2)
            store().mkdir("bucket")
            yield variables
        finally:
            server.kill()
            server.wait()
            s3fs.S3FileSystem.clear_instance_cache()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def url(environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield f"s3://bucket/{uuid.uuid4().hex}"
    assert list(tmp_path.iterdir()) == []


def keys(url):
    return [key.removeprefix(url.removeprefix("s3://") + "/") for key in store().find(url)]


def run_to(environment, url, steps):
    os.environ.update(environment)
    model = mc.parallelize(Model(), topology())
    optimizer = optimizer_for(model)
    with mc.Checkpoints(url, keep=2) as checkpoints:
        first = checkpoints.resume(model, optimizer)
        for step in range(first, steps):
            train(model, optimizer, [step])
            checkpoints.save(step + 1, model, optimizer)
    return first, whole_state(model)


def is_refused_on_all_ranks(environment, url):
    os.environ.update(environment)
    client = type(store())
    with (
        mock.patch.object(client, "_call_s3", side_effect=LookupError("no route") if dist.get_rank() == 0 else None),
        pytest.raises(mc.CheckpointError, match="LookupError: no route"),
    ):
        mc.Checkpoints(url).resume(Model())


@pytest.mark.slow
def test_a_run_on_a_store_is_pruned_verified_and_resumed_under_another_layout(environment, url):
    with Ranks(2) as ranks:
        first, unbroken = ranks.run(run_to, environment, url, 4)[0]
        assert (first, len(keys(url)), {key.split("/")[0] for key in keys(url)}) == (0, 6, {"step-3", "step-4"})
        model = Model(1)
        assert mc.Checkpoints(url).resume(model) == 4
        assert_close(dict(model.state_dict()), unbroken)
        file = f"{url}/{keys(url)[-1]}"
        store().pipe_file(file, b"x" + store().cat_file(file)[1:])
        with pytest.raises(mc.CheckpointError, match=f"{file} is damaged"):
            mc.load_checkpoint(f"{url}/step-4", Model())
        assert_close(ranks.run(run_to, environment, url, 4)[0], (3, unbroken))
        assert len(keys(url)) == 6
        ranks.run(is_refused_on_all_ranks, environment, url)
    with pytest.raises(mc.CheckpointError, match="saves of another run"):
        mc.Checkpoints(url).save(1, Model())
    with pytest.raises(mc.CheckpointError, match="is one save, and not a series"):
        mc.Checkpoints(f"{url}/step-4").resume(Model())


@pytest.mark.slow
def test_a_file_of_several_parts_comes_back_and_a_failed_upload_leaves_it(url):
    saved, loaded = (torch.nn.Linear(4000, 4000) for _ in range(2))
    mc.save_checkpoint(url, saved)
    before = keys(url)
    with (
        mock.patch("s3fs.S3File.commit", side_effect=ConnectionResetError("reset")),
        pytest.raises(mc.CheckpointError, match=r"could not write s3://.*reset"),
    ):
        mc.save_checkpoint(url, weights(1))
    mc.load_checkpoint(url, loaded)
    assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert keys(url) == before


def holds(url):
    (checkpoints := mc.Checkpoints(url, background=False)).save(1, weights(1))
    return checkpoints


@pytest.mark.slow
def test_a_second_writer_on_a_store_is_refused_until_the_first_has_died(environment, url):
    with mc.Checkpoints(url, background=False) as checkpoints:
        with Job(holds, url, environment=environment):
            model = weights(0)
            assert checkpoints.resume(model) == 1
            with pytest.raises(mc.CheckpointError, match=f"another job is writing to {url}"):
                checkpoints.save(2, model)
        checkpoints.save(2, model)
    assert len(keys(url)) == 4


@pytest.mark.parametrize("is_series", thorough(True, False))
def test_two_jobs_race_on_a_store(environment, url, is_series):
    race(url, is_series, "are missing", seconds=60, environment=environment)


def test_a_load_starts_again_if_its_files_go_after_they_were_verified():
    mc.save_checkpoint(path := f"memory://{uuid.uuid4().hex}", weights(1))
    verify, values = Checkpoint._verify, [2]

    def verify_and_replace(*arguments):
        verify(*arguments)
        if values:
            mc.save_checkpoint(path, weights(values.pop()))

    with mock.patch.object(Checkpoint, "_verify", verify_and_replace):
        mc.load_checkpoint(path, model := weights(0))
    assert value_of(model) == 2


def test_other_file_systems_of_fsspec_work_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (f"memory://{uuid.uuid4().hex}/run/", f"file://{tmp_path}/run"):
        with mc.Checkpoints(path, keep=1) as checkpoints:
            model = weights(0)
            assert checkpoints.resume(model) == 0
            checkpoints.save(1, weights(1, model)), checkpoints.save(2, weights(2, model))
        assert [child.name for child in checkpoints.path.iterdir()] == ["step-2"]
        mc.load_checkpoint(checkpoints.path / "step-2", model := weights(0))
        assert value_of(model) == 2
    assert [child.name for child in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    "path",
    [
        "nonesuch://a/b",
        Path("memory://a/b"),
        Path("memory://a/b").absolute,
        "simplecache::memory://a/b",
        Path("simplecache::memory://a/b"),
    ],
)
def test_what_is_not_quite_a_url_is_refused(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    path = path() if callable(path) else path
    for verb in (mc.save_checkpoint, mc.load_checkpoint, lambda path, model: mc.Checkpoints(path)):
        with pytest.raises(ValueError, match="URL"):
            verb(path, weights(0))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("path", ["memory://a/b.json", Path("memory://a/b.json")])
def test_nothing_else_makes_a_local_folder_of_a_url(tmp_path, monkeypatch, capsys, path):
    monkeypatch.chdir(tmp_path)
    with mc.record_traffic(layer := small_layer(), "trace") as recorder:
        layer(torch.randn(9, 16)), recorder.step()
    links = mc.LinkProfile.preset(inside_node="nvlink4", across_nodes="ethernet-100g")
    verbs = [mc.Placement({"a": [[0]]}).save, mc.Placement.load, links.save, mc.LinkProfile.load, mc.place_experts]
    for verb in (*verbs, lambda path: mc.record_traffic(layer, path).__enter__()):
        with pytest.raises(ValueError, match="URL"):
            verb(path)
    options = [("report", "trace", option) for option in ("--html", "--csv", "--perfetto", "--alltoallv")]
    for arguments in (*options, ("report",), ("place", "trace", "--output"), ("tune", "--output")):
        with pytest.raises(SystemExit, match="2"):
            sys.exit(main([*arguments, str(path)]))
        assert "URL" in capsys.readouterr().err
    assert [child.name for child in tmp_path.iterdir()] == ["trace"]
