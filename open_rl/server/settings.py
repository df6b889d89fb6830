from dataclasses import dataclass

from open_rl.settings import Settings, setting

KEY_VARIABLE = "TINKER_API_KEY"
MAX_REQUEST_BYTES = 2**26
MAX_TARGETS = 2**24
"""In one request."""
MAX_SAMPLES = 1024
"""In one request."""
MAX_WAITING_BYTES = 2**30
"""The most that one session's unanswered requests may take. Beyond this the client is told to wait."""
MAX_SESSIONS = 1024


@dataclass(frozen=True)
class ServerOptions(Settings):
    """Options of serve"""

    host: str = setting("127.0.0.1", f"The address to listen on. Any but loopback needs {KEY_VARIABLE}.")
    port: int = setting(8000, "The port to listen on; 0 is any free one.", minimum=0, maximum=65535)
    served_model_name: list[str] = setting([], "Further names that clients may give for the model.")
    served_teacher_name: list[str] = setting([], "Further names for teacher_name_or_path.")
    max_sequence_length: int = setting(
        32768,
        "The most tokens of a datum, or of a prompt with its sample. The model's context also limits it.",
        minimum=2,
    )
    max_lora_rank: int = setting(128, "The largest rank that a client may ask for.", minimum=1, maximum=512)
    max_models: int = setting(8, "The most models in training at once, over all clients.", minimum=1)
    max_samplers: int = setting(32, "The most snapshots kept for sampling, over all clients.", minimum=1)
    session_timeout: float = setting(
        300.0, "Seconds after which a silent client's models and samplers are freed.", above=0
    )
