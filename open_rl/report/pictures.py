"""Small copies of the pictures that the stored samples have. They are in the run's folder, by key."""

from collections.abc import Iterable

from open_rl.files import write_file
from open_rl.pictures.picture import MARK, Picture, jpeg_url
from open_rl.stored.folder import RunFolder

_LONGEST_SIDE = 224
_MOST_ON_A_PAGE = 600


def keep_small_copies(folder: RunFolder, pictures: Iterable[Picture]) -> None:
    for picture in pictures:
        if not (path := folder.pictures / f"{picture.key}.jpg").exists():
            write_file(path, picture.as_jpeg(_LONGEST_SIDE, quality=80))


def small_copies(folders: list[RunFolder], text: str) -> dict[str, str]:
    """Returns a data: URL for each mark in the text whose picture one of the runs has kept."""
    urls: dict[str, str] = {}
    for key in dict.fromkeys(MARK.findall(text)):
        if len(urls) == _MOST_ON_A_PAGE:
            break
        for folder in folders:
            if (path := folder.pictures / f"{key}.jpg").is_file():
                urls[key] = jpeg_url(path.read_bytes())
                break
    return urls
