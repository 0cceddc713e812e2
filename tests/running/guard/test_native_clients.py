"""Each client is pointed at the test's own server, which never answers."""

import asyncio
import contextlib
import select
from unittest import mock

import pytest
from running.guard.guard_kit import (
    Refused,
    only_on_linux,
    swallowing,
    task_doing,
    was_reached,
    with_threads_and_forks,
)

pytestmark = [only_on_linux, with_threads_and_forks]


def async_grpc(grpc, host, port):
    async def call():
        async with grpc.aio.insecure_channel(f"{host}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            await channel.unary_unary("/test/Call")(b"", timeout=0.3)

    asyncio.run(call())


def grpc_readiness(grpc, host, port):
    with grpc.insecure_channel(f"{host}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        grpc.channel_ready_future(channel).result(timeout=0.3)


def in_uvloop(uvloop, work):
    with contextlib.closing(uvloop.new_event_loop()) as loop:
        transport, _ = loop.run_until_complete(work(loop))
        transport.close()


def uvloop_connection(uvloop, host, port):
    in_uvloop(uvloop, lambda loop: loop.create_connection(asyncio.Protocol, host, port))


def uvloop_endpoint(uvloop, host, port):
    in_uvloop(uvloop, lambda loop: loop.create_datagram_endpoint(asyncio.Protocol, remote_addr=(host, port)))


def new_curl(pycurl, host, port):
    handle = pycurl.Curl()
    handle.setopt(pycurl.URL, f"http://{host}:{port}/")
    handle.setopt(pycurl.PROXY, "")
    handle.setopt(pycurl.TIMEOUT_MS, 300)
    return handle


def curl(pycurl, host, port):
    new_curl(pycurl, host, port).perform()


def curl_multi(pycurl, host, port):
    multi = pycurl.CurlMulti()
    multi.add_handle(new_curl(pycurl, host, port))
    for _ in range(3):
        multi.perform()
        multi.select(0.1)


def kafka_producer(kafka, host, port):
    kafka.Producer({"bootstrap.servers": f"PLAINTEXT://{host}:{port}"}).list_topics(timeout=0.3)


def kafka_consumer(kafka, host, port):
    consumer = kafka.Consumer(**{"bootstrap.servers": f"{host}:{port}", "group.id": "test"})
    with contextlib.closing(consumer):
        consumer.list_topics(timeout=0.3)


def kafka_admin(admin, host, port):
    admin.AdminClient({"bootstrap.servers": f"{host}:{port}"}).list_topics(timeout=0.3)


QUICKLY = {"client_options": {"allow_http": True, "timeout": "300ms"}, "retry_config": {"max_retries": 0}}


def obstore_http(store, host, port):
    store.HTTPStore.from_url(f"http://{host}:{port}", **QUICKLY).get("key")


def obstore_s3(store, host, port):
    bucket = store.S3Store("bucket", endpoint=f"http://{host}:{port}", skip_signature=True, **QUICKLY)
    asyncio.run(bucket.put_async("key", b"1"))


def arrow_s3(fs, host, port):
    fs.S3FileSystem(endpoint_override=f"{host}:{port}", scheme="http", region="test", anonymous=True)


def pandas_parquet(parquet, host, port):
    uri = f"s3://key:secret@bucket/a.parquet?endpoint_override={host}:{port}&scheme=http&region=test"
    pytest.importorskip("pandas").DataFrame({"a": [1]}).to_parquet(uri)


def polars_parquet(polars, host, port):
    options = {"aws_endpoint_url": f"http://{host}:{port}", "aws_region": "test", "skip_signature": "true"}
    polars.DataFrame({"a": [1]}).write_parquet("s3://bucket/a.parquet", storage_options=options)


def polars_scan(polars, host, port):
    polars.scan_csv([f"http://{host}:{port}/a.csv"]).collect()


def delta_options(host, port):
    keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_REGION": "test"}
    return {"AWS_ENDPOINT_URL": f"http://{host}:{port}", "AWS_ALLOW_HTTP": "true", **keys}


def delta_write(deltalake, host, port):
    rows = pytest.importorskip("pyarrow").table({"a": [1]})
    deltalake.write_deltalake("s3://bucket/table", rows, storage_options=delta_options(host, port))


def delta_create(deltalake, host, port):
    schema = deltalake.Schema([deltalake.Field("a", "long")])
    deltalake.DeltaTable.create("s3://bucket/table", schema, storage_options=delta_options(host, port))


def delta_look(deltalake, host, port):
    deltalake.DeltaTable.is_deltatable(
        table_uri="s3://bucket/table", storage_options=delta_options(host, port)
    )


# Where they are allowed, these connect only later, or go on trying for minutes.
ONLY_REFUSED = [
    ("uvloop", uvloop_endpoint),
    ("pyarrow.fs", arrow_s3),
    ("pyarrow.parquet", pandas_parquet),
    ("polars", polars_parquet),
    ("polars", polars_scan),
    ("deltalake", delta_write),
    ("deltalake", delta_create),
    ("deltalake", delta_look),
]
STREAMS = [
    ("grpc", async_grpc),
    ("grpc", grpc_readiness),
    ("uvloop", uvloop_connection),
    ("pycurl", curl),
    ("pycurl", curl_multi),
    ("confluent_kafka", kafka_producer),
    ("confluent_kafka", kafka_consumer),
    ("confluent_kafka.admin", kafka_admin),
    ("obstore.store", obstore_http),
    ("obstore.store", obstore_s3),
]


@pytest.mark.parametrize(("module", "client"), [*STREAMS, *ONLY_REFUSED])
def test_a_client_is_stopped_before_it_connects(run_task, server, address, module, client):
    library = pytest.importorskip(module)
    with pytest.raises(Refused, match=rf"clients.py:\d+: Task 'work' tried to reach 127.0.0.2:{address[1]}"):
        run_task(task_doing(swallowing(client), library, *address))
    assert not was_reached(server)


@pytest.mark.allow_network("127.0.0.2")
@pytest.mark.parametrize(("module", "client"), STREAMS)
def test_a_client_connects_where_it_is_allowed_to(run_task, server, address, module, client):
    library = pytest.importorskip(module)
    run_task(task_doing(swallowing(client), library, *address))
    assert select.select([server], [], [], 10)[0]


def test_pymongo_does_not_wait_out_its_timeout(run_task, server, address):
    pymongo = pytest.importorskip("pymongo")

    def ping():
        with pymongo.MongoClient(*address, serverSelectionTimeoutMS=3_600_000) as client:
            client.admin.command("ping")

    with pytest.raises(Refused, match=r"tried to reach 127\.0\.0\.2"):
        run_task(task_doing(ping))
    assert not was_reached(server)


@pytest.mark.allow_network("127.0.0.2")
def test_pyarrow_gets_a_file_system_that_is_local_or_allowed(run_task, address, tmp_path):
    fs = pytest.importorskip("pyarrow.fs")
    assert run_task(task_doing(fs.FileSystem.from_uri, tmp_path.as_uri()))
    assert run_task(task_doing(arrow_s3, fs, *address))


def test_a_store_in_memory_is_free(run_task):
    store = pytest.importorskip("obstore.store").MemoryStore()
    assert run_task(task_doing(store.put, "key", b"1"))


def test_an_async_driver_is_still_mocked_as_one(run_task):
    pytest.importorskip("psycopg")
    with mock.patch("psycopg.AsyncConnection.connect") as connect:
        assert isinstance(connect, mock.AsyncMock)
