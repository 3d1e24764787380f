"""The only part of the package that imports FedML.

``fedml_filterfl.pth`` imports this package as Python starts, so that FedML loads in a user's own
script too. It and :mod:`hook` therefore import nothing that Python has not already loaded.
"""

from fedml_filterfl.adapter import hook

hook.install()
