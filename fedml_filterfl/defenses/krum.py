"""Krum (Blanchard et al., 2017): Multi-Krum that keeps one upload."""

from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.multikrum import MultiKrum


@register_defense("krum")
class Krum(MultiKrum):
    """Adopts the one upload that lies closest to its neighbours."""

    def _default_keep(self, honest: int) -> int:
        return 1
