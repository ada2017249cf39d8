"""Stores on an S3-compatible server, which the test starts on loopback."""

import json
import socket
import time

import fsspec
import pytest
import xarray
from sweeps import gains, line_study, run

import gradsweep
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.store.lock import LEASE_SECONDS, exclusive

pytest.importorskip("s3fs")
moto_server = pytest.importorskip("moto.server")


@pytest.fixture(scope="module")
def bucket():
    server = moto_server.ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        fsspec.filesystem("s3").mkdir("studies")
        yield "s3://studies"
    server.stop()


def test_worker_processes_write_to_s3(tmp_path, bucket):
    url = f"{bucket}/first.zarr"
    assert gains(run(line_study(tmp_path, sweep={"env.gain": [2]}), url, None, workers=1)) == [2]


@pytest.mark.slow
def test_a_store_on_s3_grows_and_refuses_changes(tmp_path, bucket, one_worker):
    url = f"{bucket}/grown.zarr"
    run(line_study(tmp_path, sweep={"env.gain": [2]}), url, one_worker)
    grown = run(line_study(tmp_path, sweep={"env.gain": [1, 2]}), url, one_worker)
    xarray.testing.assert_identical(gradsweep.open_results(url), grown)
    assert gains(xarray.open_zarr(url)) == [1, 2]
    with pytest.raises(InputError, match="horizon: was 1, is now 2"):
        run(line_study(tmp_path, horizon=2, sweep={"env.gain": [2]}), url, one_worker)
    with pytest.raises(InputError, match="is not a gradsweep store"):
        run(line_study(tmp_path), bucket, one_worker)
    with pytest.raises(InputError, match=r"cannot write to .*bucket"):
        run(line_study(tmp_path), "s3://missing/store", one_worker)


def test_the_lease_admits_one_run_and_outlives_none(bucket):
    store = Store(f"{bucket}/leased.zarr")

    def enter():
        with exclusive(store, "second"):
            return True

    def leave_lease(host, pid, age):
        lease = {"host": host, "pid": pid, "time": time.time() - age}
        store.write("cells/run/lock", json.dumps(lease).encode())

    with exclusive(store, "first"), pytest.raises(InputError, match="another run is writing"):
        enter()
    assert enter()
    leave_lease("elsewhere", 1, age=1)
    with pytest.raises(InputError, match="from elsewhere"):
        enter()
    leave_lease("elsewhere", 1, age=LEASE_SECONDS + 1)
    assert enter()
    leave_lease(socket.gethostname(), 2**22 + 1, age=1)
    assert enter()
