"""Package discovery. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# patches/ and specs/ stand at the top level but install inside the package. Naming their real
# folders keeps the build independent of the symbolic links that serve a checkout.
NAMES = find_packages(include=["patches*", "specs"])
TOP_LEVEL = {f"mindspeed_adapter.{name}": name.replace(".", "/") for name in NAMES}

setup(
    packages=sorted({*find_packages(include=["mindspeed_adapter*"]), *TOP_LEVEL}),
    package_dir=TOP_LEVEL,
    package_data={"mindspeed_adapter": ["py.typed"], "mindspeed_adapter.patches": ["*.json"]},
)
