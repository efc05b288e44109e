"""Installs each source folder under `tilewright`, whose own files are in api/."""

from pathlib import Path

from setuptools import find_packages, setup

# `tilewright.export` is the function, so that folder's package has another name.
NAMES = {"api": "tilewright", "export": "tilewright.exporter"}

folders = sorted(file.parent.name for file in Path().glob("*/__init__.py"))
roots = {NAMES.get(folder, f"tilewright.{folder}"): folder for folder in folders}
inner = [f"{root}.{name}" for root, folder in roots.items() for name in find_packages(folder)]
setup(package_dir=roots, packages=[*roots, *inner])
