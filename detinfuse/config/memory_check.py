"""A check that the model fits in memory. It is a lower bound: a config that passes may still need smaller batches."""

from detinfuse.config.schema import Config
from detinfuse.utils import InputError
from detinfuse.utils.device import choose_precision, get_total_memory_bytes

# The number of LoRA parameters per unit of `model.lora.rank`, as a fraction of the model's parameters, for Vicuna.
LORA_FRACTION_PER_RANK = 3.6e-4
# The weight, its gradient and AdamW's two moments, in fp32.
BYTES_PER_TRAINABLE_PARAMETER = 16
# NF4 has one fp32 scale for each block of 64 weights.
BYTES_PER_QUANTIZED_PARAMETER = {"nf4": 0.5 + 4 / 64, "int8": 1.0}
# The fraction of the parameters that are in the language model's blocks. It is 0.92 in LLaVA-1.5-7B, and 0.95 in 13B.
QUANTIZED_FRACTION = 0.95


def check_memory(config: Config, device: str, training: bool) -> None:
    """Raise `InputError` if the weights, and with `training` LoRA's optimizer state, exceed the memory of `device`.

    The estimate uses `model.billions`, so it needs no download. Without that setting, nothing is checked.
    """
    if not (config.model.billions and config.loads_weights):
        return
    precision = choose_precision(config.model.precision, device)
    bytes_per_parameter = 2.0 if precision == "bf16" else 4.0
    quantization = config.model.quantization
    if quantization:
        bytes_per_parameter -= QUANTIZED_FRACTION * (bytes_per_parameter - BYTES_PER_QUANTIZED_PARAMETER[quantization])
    # The number of LoRA parameters of other `target_modules` is unknown without the model's config.
    trains_all_layers = training and config.model.lora.target_modules in (None, "all-linear")
    if trains_all_layers:
        bytes_per_parameter += LORA_FRACTION_PER_RANK * config.model.lora.rank * BYTES_PER_TRAINABLE_PARAMETER
    required_gb = config.model.billions * bytes_per_parameter
    available_gb = get_total_memory_bytes(device) / 1e9
    if required_gb <= available_gb or (training and config.uses_fsdp):
        return

    remedies = ["Use a machine with a larger GPU", "use smolvlm_ftbi.yaml" if training else "use smolvlm_tfi.yaml"]
    if precision == "fp32":
        remedies.append("set --model.precision bf16")
    if quantization != "nf4":
        remedies.append("set --model.quantization nf4")
    elif trains_all_layers:
        remedies.append(f"reduce --model.lora.rank (now {config.model.lora.rank})")
    if training and device != "cpu" and not quantization:
        remedies.append("shard the model across GPUs with --trainer.strategy fsdp")
    raise InputError(
        f"{config.model.name} needs at least {required_gb:.0f} GB of memory in {quantization or precision}, but this "
        f"machine's {'CPU' if device == 'cpu' else 'GPU'} has {available_gb:.0f} GB. {', or '.join(remedies)}."
    )
