"""Lets an agent reach our endpoint directly, also where a proxy is set."""

import os


def no_proxy_variables(*hosts: str) -> dict[str, str]:
    """Returns `no_proxy`, in both spellings, with these hosts added to the user's own."""
    users_own = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    value = ",".join([users_own, *hosts] if users_own else hosts)
    return {"no_proxy": value, "NO_PROXY": value}
