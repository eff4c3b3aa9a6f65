"""PyTorch-BigGraph 1.0.0, which needs setuptools<81, with kgfast's model and negatives."""

import logging
import sys
import tempfile
from pathlib import Path

import h5py
import pyarrow.parquet as pq
from torchbiggraph.config import parse_config
from torchbiggraph.train import train

ENTITIES, RELATIONS, TRIPLE_COUNT = 5_000_000, 100, 400_000

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, stream=sys.stdout)
    triples = pq.read_table(sys.argv[1])[-TRIPLE_COUNT:]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "entity_count_all_0.txt").write_text(str(ENTITIES))
        Path(directory, "dynamic_rel_count.txt").write_text(str(RELATIONS))
        with h5py.File(Path(directory, "edges_0_0.h5"), "w") as file:
            file.attrs["format_version"] = 1
            for key, ours in (("lhs", "head"), ("rel", "relation"), ("rhs", "tail")):
                file[key] = triples[ours].to_numpy()
        config = {
            "entity_path": directory,
            "edge_paths": [directory],
            "checkpoint_path": f"{directory}/model",
            "entities": {"all": {"num_partitions": 1}},
            "relations": [{"name": "all", "lhs": "all", "rhs": "all", "operator": "diagonal"}],
            "dynamic_relations": True,
            "dimension": 128,
            "global_emb": False,
            "comparator": "dot",
            "loss_fn": "softmax",
            "batch_size": 1024,
            "num_batch_negs": 1024,
            "num_uniform_negs": 512,
            "eval_fraction": 0,
            "workers": 2,
        }
        train(parse_config(config))
