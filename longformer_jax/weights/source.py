"""Where a model's files are: a folder, or a repository on the Hugging Face hub."""

import os
from pathlib import Path

from longformer_jax.errors import UsageError, first_line
from longformer_jax.files import could_be_on_hub

CONFIG = "config.json"


class Source:
    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.on_hub = isinstance(name, str) and could_be_on_hub(name)
        self.name = os.fspath(name if self.on_hub else Path(name).expanduser())
        self.revision = revision
        if revision is not None and not self.on_hub:
            raise UsageError(f"{self.name} is a path, so it has no revision {revision}. Leave that out.")

    def file(self, name: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        if not self.on_hub:
            return path if (path := Path(self.name, name)).is_file() else None

        from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except (OSError, ValueError, errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if name != CONFIG:
                # Offline, a file that is not in the cache counts as absent, so that a cached .bin is still found.
                was_absent = is_offline_mode() or try_to_load_from_cache(self.name, name, revision=self.revision)
                responses = (getattr(x, "response", None) for x in (error, error.__cause__))
                if was_absent or any(getattr(response, "status_code", None) == 404 for response in responses):
                    return None
                raise UsageError(
                    f"The Hugging Face hub did not say whether {self.name} has a {name} "
                    f"({first_line(error.__cause__ or error)}). Try again, or set HF_HUB_OFFLINE=1 to use the cache."
                ) from None
            raise UsageError(
                f"{self.name} is not a model folder here, and the Hugging Face hub did not give its {name} "
                f"({first_line(error)}). Check the name and the connection; a private model needs HF_TOKEN."
            ) from None
