from Cython.Build import cythonize
from setuptools import setup

setup(packages=["downstream"], ext_modules=cythonize("downstream/with_cython.pyx", build_dir="build"))
