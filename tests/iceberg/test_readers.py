"""What the sink writes, as PyIceberg and DuckDB read it, and beside PyIceberg as another writer."""

import base64
import os
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
from conftest import until
from pyiceberg import transforms, types
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import StaticTable
from pyiceberg.types import NestedField


def numbers(table, **scan):
    return sorted(table.scan(**scan).to_arrow()["n"].to_pylist())


def count(table):
    return sum(task.file.record_count for task in table.refresh().scan().plan_files())


def test_both_readers_get_each_type_and_skip_files_by_their_bounds(lake, duck):
    kinds = {
        "n": "int64",
        "price": "decimal(9,2)",
        "total": "decimal(30,4)",
        "at": "timestamp",
        "name": "string",
        "lines": "list<struct<sku:string,sizes:map<string,list<double>>>>",
    }
    sink = {"path": "my lake", "columns": [{"name": name, "type": kind} for name, kind in kinds.items()]}
    lines = [{"sku": "a", "sizes": {"eu": [1.5, None], "us": []}}, None]
    for n in (-2, 5):
        lake.put(
            {
                "n": n,
                "price": n / 4,
                "total": n * 10**20,
                "at": f"2024-03-05T10:20:30.00000{abs(n)}Z",
                "name": "é" * 99 + str(n),
                "lines": lines,
            }
        )
        lake.catch_up(sink)
    table = StaticTable.from_metadata(str(lake.folder / "my lake"))
    for row_filter in ("n < 0", "price < 0.00", "total < 0.0000", "at < '2024-03-05T10:20:30.000003+00:00'"):
        assert len(table.scan(row_filter=row_filter).plan_files()) == 1
        assert numbers(table, row_filter=row_filter) == [-2]
    assert numbers(table, row_filter=f"name = '{'é' * 99}5'") == [5]
    query = (
        f"SELECT price, total, epoch_us(\"at\") % 10, lines FROM iceberg_scan('{lake.folder}/my lake') WHERE total < 0"
    )
    assert duck.sql(query).fetchall() == [(Decimal("-0.50"), Decimal(-2 * 10**20), 2, lines)]


def test_merged_manifests_and_expired_snapshots_read_the_same(lake, duck):
    hint = lake.folder / "lake/metadata/version-hint.text"
    columns = [{"name": "n", "type": "int64"}, {"name": "the region", "type": "string"}]
    sink = {"path": "lake", "columns": columns, "partition_by": ["the region", "day(_time)"], "keep_snapshots": 5}
    job = lake.start(sink | {"commit_interval": "0s"})
    for n in range(110):
        lake.put({"n": n, "the region": [None, "eu", "us/east"][n % 3]})
        until(lambda: hint.exists() and int(hint.read_text()) == n + 2)  # noqa: B023
    job.terminate()
    table = StaticTable.from_metadata(str(lake.folder / "lake"))
    assert (len(table.snapshots()), len(table.current_snapshot().manifests(table.io))) == (5, 12)
    assert numbers(table, row_filter="\"the region\" = 'eu'") == list(range(1, 110, 3))
    assert sorted(table.inspect.entries()["sequence_number"].to_pylist()) == list(range(1, 111))
    assert duck.sql(
        f"SELECT sum(n) FROM iceberg_scan('{lake.folder}/lake') WHERE \"the region\" IS NULL"
    ).fetchone() == (1998,)


def test_an_existing_table_keeps_its_types_and_its_partitioning(lake):
    identity = uuid.uuid4()
    columns = {  # the type, what a producer writes, and what a reader gets
        "n": (types.IntegerType(), 7, 7),
        "ratio": (types.FloatType(), 0.5, 0.5),
        "id": (types.UUIDType(), str(identity), identity),
        "opens": (types.TimeType(), "09:30:00.25", time(9, 30, 0, 250_000)),
        "local": (types.TimestampType(), "2024-03-05 10:20:30", datetime(2024, 3, 5, 10, 20, 30)),
        "at": (types.TimestamptzType(), "1969-12-31T23:00:00Z", datetime(1969, 12, 31, 23, tzinfo=UTC)),
        "born": (types.DateType(), "1969-07-20", date(1969, 7, 20)),
        "price": (types.DecimalType(12, 2), -1.25, Decimal("-1.25")),
        "code": (types.FixedType(2), base64.b64encode(b"ab").decode(), b"ab"),
        "name": (types.StringType(), "ключ", "ключ"),
        "tags": (types.ListType(99, types.LongType(), element_required=True), [1, 2], [1, 2]),
    }
    ids = {name: number for number, name in enumerate(columns, 1)}
    parts = {
        "n": transforms.BucketTransform(8),
        "id": transforms.BucketTransform(4),
        "name": transforms.TruncateTransform(2),
        "born": transforms.MonthTransform(),
        "at": transforms.IdentityTransform(),
        "price": transforms.IdentityTransform(),
    }
    schema = Schema(*(NestedField(ids[name], name, kind) for name, (kind, _, _) in columns.items()))
    spec = PartitionSpec(
        *(PartitionField(ids[name], 1000 + ids[name], how, f"{name}_part") for name, how in parts.items())
    )
    table = lake.catalog.create_table("shop.orders", schema, partition_spec=spec)
    record = {name: given for name, (_, given, _) in columns.items()}
    lake.put(record, record | {"n": 2**31, "tags": [None]})
    lake.catch_up(lake.rest)

    whole = "n = 7 and name = 'ключ' and born = '1969-07-20' and price = -1.25 and at = '1969-12-31T23:00:00+00:00'"
    [row] = table.refresh().scan(row_filter=whole).to_arrow().to_pylist()
    assert row == {name: read for name, (_, _, read) in columns.items()} | {"_rescued": None}
    [task] = table.scan(row_filter=whole).plan_files()
    assert task.file.partition[1] == parts["id"].transform(types.UUIDType())(identity)
    [misfit] = table.scan(row_filter="n is null").to_arrow().to_pylist()
    assert misfit["tags"] is None and b"2147483648" in misfit["_rescued"]


def test_another_writer_appends_compacts_adds_a_column_and_rolls_back(lake):
    table = lake.catalog.create_table("shop.orders", Schema(NestedField(1, "n", "long")))
    job = lake.start(lake.rest | {"commit_interval": "0s"})
    lake.put({"n": 0}, {"n": 1})
    until(lambda: count(table) == 2)
    table.append(pa.table({"n": [100]}))
    table.overwrite(table.scan().to_arrow())
    with table.update_schema() as update:
        update.add_column("region", types.StringType())
    compacted = table.refresh().current_snapshot().snapshot_id
    lake.put({"n": 2})
    until(lambda: count(table) == 4)
    lake.put({"n": 3, "region": "eu"})
    until(lambda: count(table) == 5)
    assert numbers(table, row_filter="region = 'eu'") == [3]

    job.kill()
    job.wait()
    table.manage_snapshots().rollback_to_snapshot(compacted).commit()
    lake.catch_up(lake.rest)
    assert numbers(table.refresh()) == [0, 1, 2, 3, 100]
    assert table.current_snapshot().parent_snapshot_id == compacted


def test_columns_that_differ_in_case_or_cannot_be_written_leave_the_others_right(lake):
    by_number = types.MapType(8, types.IntegerType(), 9, types.StringType(), value_required=False)
    fields = NestedField(1, "id", "string"), NestedField(2, "ID", "string"), NestedField(3, "names", by_number)
    table = lake.catalog.create_table("shop.orders", Schema(*fields))
    lake.put({"id": "low", "ID": "UP"})
    lake.catch_up(lake.rest | {"columns": [{"name": "id"}]})
    assert table.refresh().scan().to_arrow().to_pylist() == [{"id": "low", "ID": "UP", "names": None, "_rescued": None}]
    assert lake.start(lake.rest | {"columns": [{"name": "names"}]}).wait(120) == 2


def test_a_table_that_a_catalog_has_adopted_is_not_written_behind_its_back(lake):
    lake.catch_up({"path": "lake"})
    (lake.folder / "lake/metadata/00002-adopted.metadata.json").write_text("{}")
    assert lake.start({"path": "lake"}, "--until-caught-up").wait(120) == 2


def test_a_large_file_goes_to_s3_in_parts_and_a_small_one_in_one_request(lake):
    lake.s3.create_bucket(Bucket=f"plain-{lake.name}")
    sink = {"path": f"s3://plain-{lake.name}/orders", "partition_by": []}
    lake.put({"noise": ""})
    lake.catch_up(sink)
    lake.put(*({"noise": base64.b64encode(os.urandom(600_000)).decode()} for _ in range(32)))
    lake.catch_up(sink)
    files = lake.s3.list_objects_v2(Bucket=f"plain-{lake.name}", Prefix="orders/data/")["Contents"]
    assert ["-" in file["ETag"] for file in sorted(files, key=lambda file: file["Size"])] == [False, True]
    rows = StaticTable.from_metadata(sink["path"], lake.s3_properties).scan().to_arrow()
    assert sum(map(len, rows["_data"].to_pylist())) == 32 * 800_000 + 33 * len('{"noise": ""}')
