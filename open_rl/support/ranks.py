import os


def is_first_rank() -> bool:
    """Known before the process group exists. Only a launcher sets LOCAL_RANK, so a stray RANK does not count."""
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"
