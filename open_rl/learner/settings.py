from dataclasses import dataclass

from open_rl.errors import InputError
from open_rl.settings import Settings, setting


@dataclass(frozen=True)
class LearnerSettings(Settings):
    """Learners and memory"""

    pack_length: int | None = setting(
        None,
        "Tokens in a training row. It sets memory use and never the result. Unset, it is chosen to fit.",
        minimum=1,
    )
    per_device_train_batch_size: int = setting(1, "Rows in one forward pass.", minimum=1)
    gradient_checkpointing: bool = setting(False, "Compute each block again in the backward pass, to save memory.")
    activation_memory_budget: float = setting(
        1.0,
        "The share of activations that the compiler keeps. Below 1 it turns compile_model on and wins over "
        "gradient_checkpointing.",
        minimum=0,
        maximum=1,
    )
    compile_model: bool | None = setting(
        None, "Compile the blocks. Unset, it is on with a GPU, unless tensor_parallel_degree is above 1."
    )
    num_learners_per_node: list[int] = setting(
        [],
        "Learners on each node; a single number is for the first node alone. Unset, it is 1, or what torchrun started.",
        minimum=0,
        maximum=10_000,
    )
    num_nodes: int | None = setting(
        None,
        "The number of nodes; those without learners run engines. Unset, it is the job's.",
        minimum=1,
        maximum=10_000,
    )
    fsdp_shard_degree: int | None = setting(None, "Learners that share one copy of the weights. Unset, all.", minimum=1)
    fsdp_num_replicas: int | None = setting(None, "Copies of the sharded weights (HSDP).", minimum=1)
    tensor_parallel_degree: int = setting(1, "Learners that split each layer and train on the same rows.", minimum=1)
    sequence_parallel_size: int = setting(
        1, "Learners that split each row between them (Ulysses). They still shard the weights.", minimum=1
    )
    expert_parallel_degree: int = setting(
        1, "Learners that divide a mixture's experts, and send each other their tokens.", minimum=1
    )

    @property
    def learners_by_node(self) -> list[int]:
        counts = self.num_learners_per_node or [1]
        return counts + [0] * ((self.num_nodes or 1) - len(counts))

    @property
    def replicas_and_shards(self) -> tuple[int, int]:
        learners = sum(self.learners_by_node)
        split = self.tensor_parallel_degree
        replicas = self.fsdp_num_replicas or max(1, learners // split // (self.fsdp_shard_degree or learners))
        shards = self.fsdp_shard_degree or max(1, learners // split // replicas)
        if replicas * shards * split != learners:
            raise InputError(
                f"fsdp_num_replicas ({replicas}) x fsdp_shard_degree ({shards}) x tensor_parallel_degree ({split}) "
                f"must be the number of learners, which is {learners}. Change one, or num_learners_per_node."
            )
        if replicas * shards % self.sequence_parallel_size:
            raise InputError(
                f"sequence_parallel_size must divide the {replicas * shards} learners that would get different rows. "
                "Change it, or num_learners_per_node."
            )
        if shards % self.expert_parallel_degree:
            raise InputError(
                f"expert_parallel_degree must divide the {shards} learners that share one copy of the weights. "
                "Change it, or num_learners_per_node."
            )
        return replicas, shards

    def compiles(self, has_gpu: bool) -> bool:
        if self.compile_model is not None:
            return self.compile_model
        return self.activation_memory_budget < 1 or (has_gpu and self.tensor_parallel_degree == 1)

    def check(self) -> None:
        if self.learners_by_node[0] == 0:
            raise InputError("The first node needs a learner. Start num_learners_per_node with 1 or more.")
        if self.num_nodes and len(self.num_learners_per_node) > self.num_nodes:
            raise InputError(
                f"num_learners_per_node has more counts than num_nodes, {self.num_nodes}. Give one a node."
            )
        if self.num_learners_per_node:
            _ = self.replicas_and_shards
        if self.tensor_parallel_degree > 1 and (self.compile_model or self.activation_memory_budget < 1):
            name = "activation_memory_budget" if self.activation_memory_budget < 1 else "compile_model"
            raise InputError(
                f"{name} does not work with tensor_parallel_degree above 1: torch cannot compile split layers for rows "
                "of varying length. Remove one of the two. gradient_checkpointing works with both."
            )
        if self.activation_memory_budget < 1 and self.compile_model is False:
            raise InputError(
                "activation_memory_budget works through the compiler. Remove it, or turn compile_model on."
            )
