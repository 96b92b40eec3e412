"""Prints each requirement of pyproject.toml at its lower bound, but those that take gigabytes."""

import re
import tomllib
from pathlib import Path

LEFT_OUT = ("prefeat", "torch", "timm")  # an older torch is a CUDA build, and timm needs torchvision

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [line for lines in project["optional-dependencies"].values() for line in lines]
for line in dict.fromkeys([*project["dependencies"], *extras]):
    if re.split(r"[\[>]", line)[0] not in LEFT_OUT:
        print(line.partition(",<")[0].replace(">=", "=="))
