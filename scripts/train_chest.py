"""Trains the chest network and builds chest-findings. Requires the extras `deep` and `test`; see docs/chest.md.

python scripts/train_chest.py network MANIFEST RSNA_BOXES WORK_DIRECTORY NAME
python scripts/train_chest.py findings STORE NIH_METADATA_DIRECTORY OUTPUT.model

`network` resumes from the checkpoints in WORK_DIRECTORY, and writes the files of the weights NAME into the package.
"""

import argparse
import os
from pathlib import Path

import cv2
import pandas as pd
import torch
from chest_training.dataset import PreparedCrops
from chest_training.distillation import distil_network
from chest_training.export import export_network
from chest_training.findings import build_findings_model, read_prevalences
from chest_training.hashes import write_pretraining_hashes
from chest_training.loop import TrainingRun
from chest_training.preparation import prepare_crops

import fastcxr
from fastcxr.features.networks.packaged import WEIGHTS_DIRECTORY


def write_network(arguments):
    weights_path = WEIGHTS_DIRECTORY / f"{arguments.name}.npz"
    if weights_path.exists():
        raise SystemExit(f"{weights_path} exists, and saved models rely on it. Give new weights a new name.")
    cv2.setNumThreads(1)
    torch.manual_seed(0)
    directory = arguments.work_directory
    if not (directory / "table.csv").exists():
        prepare_crops(arguments.manifest, arguments.boxes, directory)
    torch.backends.cudnn.benchmark = True
    crops, device = PreparedCrops(directory), torch.device(arguments.device)
    worker_count = os.cpu_count() - 1 if device.type == "cuda" else 0  # on a GPU, augmentation is the bottleneck
    network = distil_network(
        TrainingRun(crops, directory, device, arguments.batch_size, arguments.step_factor, worker_count)
    )
    export_network(network.cpu(), WEIGHTS_DIRECTORY, arguments.name)
    write_pretraining_hashes(arguments.manifest, WEIGHTS_DIRECTORY / "pretraining" / weights_path.name)


def write_findings_model(arguments):
    metadata = arguments.metadata
    prevalences = read_prevalences(metadata / "Data_Entry_2017_v2020.csv.gz", metadata / "train_val_list.txt.gz")
    aucs = pd.read_csv(arguments.aucs, index_col="finding")["auc"].to_dict() if arguments.aucs else None
    fastcxr.save_model(build_findings_model(arguments.store, prevalences, aucs), arguments.output)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)

    network = commands.add_parser("network")
    network.add_argument("manifest", type=Path, help="the table of NIH images")
    network.add_argument("boxes", type=Path, help="the table of RSNA's opacity boxes")
    network.add_argument("work_directory", type=Path, help="for the crops and the checkpoints")
    network.add_argument("name", help="the name of the new weights, such as chest-2")
    network.add_argument("--step-factor", type=float, default=1, help="multiplies the number of steps")
    network.add_argument("--batch-size", type=int, default=96, help="the number of images in a step")
    network.add_argument("--device", default="cuda", help="a PyTorch device")
    network.set_defaults(run=write_network)

    findings = commands.add_parser("findings")
    findings.add_argument("store", type=Path, help="the chest features of the manifest's images")
    findings.add_argument("metadata", type=Path, help="the directory of NIH's label table and official lists")
    findings.add_argument("output", type=Path, help="the model file to write")
    findings.add_argument("--aucs", type=Path, help="the AUCs to record, from scripts/score_chest.py")
    findings.set_defaults(run=write_findings_model)

    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
