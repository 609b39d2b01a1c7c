"""Register Strata with transformers' Auto classes, without being the one to import them.

They take seconds to import and bring torch along, which `import strata` and `strata --help` must not pay for.
"""

import importlib.util
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_AUTO = "transformers.models.auto.configuration_auto"  # every Auto class imports it


def register() -> None:
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

    from strata.configuration_strata import StrataConfig
    from strata.modeling_strata import StrataForCausalLM, StrataModel
    from strata.tokenization_strata import StrataTokenizer

    AutoConfig.register(StrataConfig.model_type, StrataConfig, exist_ok=True)
    AutoModel.register(StrataConfig, StrataModel, exist_ok=True)
    AutoModelForCausalLM.register(StrataConfig, StrataForCausalLM, exist_ok=True)
    # A checkpoint that names another tokenizer class keeps it.
    AutoTokenizer.register(StrataConfig, StrataTokenizer, exist_ok=True)


class _Watcher(threading.local):
    """An import hook that registers once the Auto classes are loaded, and then does nothing more.

    They often load in the middle of another of transformers' modules, or of ours, which `register` needs whole.
    So it waits for the end of the outermost such import.
    """

    inside = False  # for each thread
    done = False  # for all of them

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        watched = package == "transformers" or (package == "strata" and name.endswith("_strata"))
        if self.done or self.inside or not watched or name in sys.modules:
            return None
        self.inside = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.inside = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's own loader, and hands the module back to it before running it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        _watcher.inside = True
        try:
            self._loader.exec_module(module)
            if _AUTO in sys.modules:
                register()
                # It stays in `sys.meta_path`: another thread may be walking that list.
                _Watcher.done = True
        finally:
            _watcher.inside = False


_watcher = _Watcher()


def register_when_loaded() -> None:
    """Register now if the Auto classes are loaded, and otherwise as soon as they are. Safe to repeat."""
    if _AUTO in sys.modules:
        register()
    elif _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
