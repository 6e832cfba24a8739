"""Streams of the numbers 0 to 60 from real libraries, over uneven files in `$LAB/shards`."""

import io
import json
import os
import tarfile
from pathlib import Path

SHARDS = [range(23), range(23, 30), range(30, 33), range(33, 61)]


def write_shards(folder):
    folder.mkdir()
    for at, shard in enumerate(SHARDS):
        (folder / f"{at}.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in shard))
        with tarfile.open(folder / f"{at}.tar", "w") as archive:
            for number in shard:
                entry = tarfile.TarInfo(f"{number:03}.cls")
                entry.size = len(str(number))
                archive.addfile(entry, io.BytesIO(str(number).encode()))


def files(suffix):
    return sorted(map(str, Path(os.environ["LAB"]).parent.glob(f"shards/*.{suffix}")))


def hugging_face(sample):
    from datasets import interleave_datasets, load_dataset

    def build():
        rows = load_dataset("json", data_files=files("jsonl"), split="train", streaming=True)
        even = rows.filter(lambda row: row["n"] % 2 == 0)
        odd = rows.filter(lambda row: row["n"] % 2).shuffle(
            seed=1, buffer_size=5, max_buffer_input_shards=1
        )
        mixed = interleave_datasets(
            [even, odd], [0.5, 0.5], 3, stopping_strategy="all_exhausted_without_replacement"
        )
        return mixed.map(lambda row: sample(row["n"]), remove_columns="n").with_format("torch")

    return build


def hugging_face_in_order(sample):
    from datasets import load_dataset

    rows = load_dataset("json", data_files=files("jsonl"), split="train", streaming=True)
    return rows.map(lambda row: sample(row["n"]), remove_columns="n").with_format("torch")


def web_dataset(sample):
    import webdataset

    shards = webdataset.WebDataset(files("tar"), shardshuffle=4)
    return shards.shuffle(8).decode().map(lambda item: sample(item["cls"]))
