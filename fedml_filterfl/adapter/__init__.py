"""The only part of the package that imports FedML.

Importing FedML warns about its own dependencies. Nobody can act on that, so it is silenced here,
before any module of this package imports it.
"""

import warnings

warnings.filterwarnings("ignore", message="pkg_resources is deprecated")
warnings.filterwarnings("ignore", message=r"urllib3 \(.*\) or chardet")
warnings.filterwarnings("ignore", module=r"(fedml|wandb|pkg_resources)(\.|$)")
