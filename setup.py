from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import find_packages, setup

setup(
    packages=find_packages("engine") + find_packages("kernels"),
    package_dir={"frictive": "engine/frictive", "frictive_kernels": "kernels/frictive_kernels"},
    package_data={"": ["py.typed", "*.pyi", "*.json", "*.yaml", "samples/*", "samples/*/*"]},
    ext_modules=[
        Pybind11Extension(
            "frictive.tree._native",
            sorted(map(str, Path("csrc").glob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").glob("*.h"))),
            cxx_std=17,
            extra_compile_args=["-O3", "-fopenmp", "-ffp-contract=fast"],
            extra_link_args=["-fopenmp"],
        )
    ],
)
