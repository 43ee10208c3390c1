"""Puts the `guard` config group on every Hydra app's search path.

Installed as `hydra_plugins/amp_guard_presets/__init__.py`. Every Hydra app imports it, so it
must not import amp_guard or torch.
"""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class AmpGuardPresets(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="amp_guard", path=f"pkg://{__name__}")
