"""Asks Hugging Face for the size of some files, or downloads them.

    hub_script.py size|download REPOSITORY FOLDER FILE...

It runs as a process of its own. huggingface_hub takes its folders from the environment as it
is imported, and its threads would put Ctrl-C off until a whole file had arrived.
"""

import sys
from pathlib import Path


def main(action: str, repository: str, folder: str, *files: str) -> None:
    import huggingface_hub as hub

    if action == "size":
        urls = [hub.hf_hub_url(repository, name) for name in files]
        print(sum(hub.get_hf_file_metadata(url, token=False).size or 0 for url in urls))
    else:
        hub.snapshot_download(repository, allow_patterns=list(files), local_dir=folder, token=False)
        # It also returns where the hub fails and the folder holds a part from before.
        if missing := [name for name in files if not Path(folder, name).is_file()]:
            raise FileNotFoundError(f"{missing[0]} did not arrive")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:  # their types come from an HTTP client that differs by release
        print(error)
        sys.exit(1)
