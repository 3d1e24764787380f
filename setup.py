"""What pyproject.toml cannot say: where the packages lie, and the start-up hook."""

from setuptools import Distribution, find_packages, setup

# These top-level folders install inside the package, so that they never shadow a user's own.
# The links of the same names in fedml_filterfl/ give mypy and a bare checkout the same view.
MAPPED = {"fedml_filterfl.attacks": "attacks", "fedml_filterfl.configs": "configs"}


class WithDataFiles(Distribution):
    """Editable builds look for ``has_data``, and without it leave out the data files."""

    has_data = Distribution.has_data_files


setup(
    distclass=WithDataFiles,
    packages=sorted({*find_packages(include=["fedml_filterfl*"]), *MAPPED}),
    package_dir={"fedml_filterfl": "fedml_filterfl", **MAPPED},
    package_data={"": ["*.yaml", "*/*.yaml", "*/*.csv", "*.html", "*.css", "py.typed"]},
    # A wheel's "purelib" is site-packages. This path reaches it in editable installs too.
    data_files=[("../purelib", ["fedml_filterfl/adapter/fedml_filterfl.pth"])],
)
