"""Finds the chat template that `chat_template_name` names."""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

from open_rl.errors import InputError, first_line, suggest

OPEN_INSTRUCT_FILE = Path("open_instruct", "dataset_transformation.py")
_BOXED = r"\n\nPlease reason step by step, and put your final answer within \\boxed{}"


def _chatml(after_user_turn: str) -> str:
    return (
        "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content }}"
        f"{{% if turn.role == 'user' %}}{{{{ '{after_user_turn}' }}}}{{% endif %}}"
        "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


TEMPLATES = {
    "plain": "{{ messages | map(attribute='content') | join('\\n\\n') }}",
    "chatml": _chatml(""),
    "qwen_instruct_user_boxed_math": _chatml(_BOXED),
}


def find_template(name: str) -> str:
    """Looks among ours, for a file, for a model's tokenizer, and in the user's open-instruct."""
    if name in TEMPLATES:
        return TEMPLATES[name]
    if names_a_model(name):
        return _of_tokenizer(name)
    fix = f"Give a Jinja file's path, a model, or one of {', '.join(TEMPLATES)}."
    if not names_one_of_theirs(name):
        return read_text(name, "chat_template_name", fix)
    file = open_instruct_file()
    if file is None:
        raise InputError(
            f"chat_template_name: there is no template {name}. {fix} "
            "For one of open-instruct's, install that, or start in its folder."
        )
    theirs = _templates_in(file)
    if name not in theirs:
        raise InputError(f"chat_template_name: {file} has no template {name}.{suggest(name, theirs)} {fix}")
    return theirs[name]


def names_a_model(name: str) -> bool:
    path = Path(name).expanduser()
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and path.suffix not in (".jinja", ".jinja2", ".j2", ".txt")
    return path.is_dir() or bool(is_hub_id and not path.exists())


def names_one_of_theirs(name: str) -> bool:
    return name.isidentifier() and name not in TEMPLATES and not Path(name).exists()


def open_instruct_file() -> Path | None:
    """Returns the file with open-instruct's templates, if there is one, without running any of its code."""
    spec = find_spec("open_instruct")
    installed = [Path(folder, OPEN_INSTRUCT_FILE.name) for folder in (spec and spec.submodule_search_locations) or []]
    return next((file for file in (OPEN_INSTRUCT_FILE, *installed) if file.is_file()), None)


def _templates_in(file: Path) -> dict[str, str]:
    """Returns the file's `CHAT_TEMPLATES`. It is parsed, and never run."""
    try:
        for node in ast.parse(file.read_bytes()).body:
            match node:
                case ast.Assign([ast.Name("CHAT_TEMPLATES")], ast.Dict(names, texts)) | ast.AnnAssign(
                    ast.Name("CHAT_TEMPLATES"), _, ast.Dict(names, texts)
                ):
                    return {
                        str(name.value): str(text.value)
                        for name, text in zip(names, texts, strict=True)
                        if isinstance(name, ast.Constant) and isinstance(text, ast.Constant)
                    }
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot read the templates in {file} ({error}). Give a Jinja file's path.") from None
    raise InputError(f"{file} has no CHAT_TEMPLATES. Set chat_template_name to a Jinja file's path.")


def _of_tokenizer(name: str) -> str:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(Path(name).expanduser(), trust_remote_code=False).get_chat_template()
    except Exception as error:
        raise InputError(
            f"chat_template_name: {name} is no file, and no model with a template ({first_line(error)}). Mend the name."
        ) from error


def read_text(path: str, setting_name: str, fix: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{setting_name}: cannot read {path} ({error.strerror}). {fix}") from None
    except UnicodeDecodeError:
        raise InputError(f"{setting_name}: {path} is not UTF-8 text. Save it as UTF-8.") from None
