"""Prints what pyarrow and DuckDB find in an archive, each pointed at the folder as it is: read_archive.py FOLDER FORMAT"""

import json
import sys

import duckdb
import pyarrow.dataset
import pyarrow.json


def main(folder: str, kind: str) -> None:
    reader, pattern = ("read_parquet", "*.parquet") if kind == "parquet" else ("read_json", "*.*")
    found = {
        "pyarrow": with_pyarrow(folder, kind),
        "duckdb": duckdb.sql(
            f"from {reader}(?, hive_partitioning = true)", params=[f"{folder}/**/{pattern}"]
        ).to_arrow_table(),
    }
    for name, table in found.items():
        types = {field.name: str(field.type) for field in table.schema}
        rows = table.to_pylist()
        print(json.dumps({"reader": name, "types": types, "rows": rows}, default=as_text))


def with_pyarrow(folder: str, kind: str) -> pyarrow.Table:
    # With a schema given, the dataset only finds the files and their partitions.
    partitions = pyarrow.schema([("dt", pyarrow.string()), ("place", pyarrow.string())])
    hive = pyarrow.dataset.partitioning(partitions, flavor="hive")
    found = pyarrow.dataset.dataset(folder, schema=partitions, format=kind, partitioning=hive)
    if not found.files[0].endswith(".zst"):
        return pyarrow.dataset.dataset(folder, format=kind, partitioning="hive").to_table()
    # A dataset knows zstd only as `.zstd`, and `read_json` as `.zst`.
    tables = []
    for file in found.get_fragments():
        table = pyarrow.json.read_json(file.path)
        place = pyarrow.dataset.get_partition_keys(file.partition_expression)["place"]
        tables.append(table.append_column("place", [[place] * len(table)]))
    return pyarrow.concat_tables(tables)


def as_text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


if __name__ == "__main__":
    main(*sys.argv[1:])
