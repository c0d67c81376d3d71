"""The models and the engines, by the names that the results use.

A case is a model's name, or that with a number after a colon, whose meaning is the section's own.
"""

OURS, ORT, OPENVINO, LLAMA = "onnxops", "onnxruntime", "openvino", "llama.cpp"
CT2 = "ctranslate2"
BASELINE = "baseline"  # another checkout of onnxops
ENGINES = [OURS, ORT, OPENVINO]

# Each with the kind of model that it stands for
FLOAT = {
    "minilm": "text encoder",
    "resnet50": "convolutional net",
    "dinov2": "vision transformer",
    "distilgpt2": "language model, a prompt",
    "smollm2": "language model, a step",
}
OTHERS = {
    "minilm_int8": "8-bit, dynamic",
    "resnet50_qdq": "8-bit, QDQ",
    "smollm2_q4": "4-bit weights",
    "minilm_fp16": "float16",
    "minilm_fused": "onnxruntime's fused ops",
    "lstm": "LSTM op",
    "piper": "speech",
    "kokoro_front": "speech",
}
TINY = {"mlp": "tiny net", "forest": "random forest"}
# The number is that of a data set.
SMALL = {
    "mobilenetv3": "mobile net",
    "mobilenet_same": "mobile net, TensorFlow's padding",
    "driver_fp16": "driving model, float16",
    "script_loop": "TorchScript's Loop, 500 trips",
    "keras_lstm": "Keras's Loops, 100 trips",
    "lightgbm": "boosted trees, 1,000 rows",
    "lightgbm_row": "boosted trees, one row",
    "columns": "pipeline with strings, 1,000 rows",
    "knn": "nearest neighbours, 256 rows",
    "knn:1": "nearest neighbours, one row",
    "mlp_float64": "float64 net, 1,000 rows",
    "mlp_float64:1": "float64 net, one row",
}
STRINGS = {"columns_row": "pipeline with strings, one row", "words": "word counts, 32 texts"}
GROWING = {
    "growing_trips": "a state that grows, 2,000 trips",
    "growing_trips:1": "the same, 20,000 trips",
    "script_append": "TorchScript, appending to a tensor under an If",
    "script_decoder": "TorchScript, attending to a growing state",
    "script_chunks": "TorchScript, a list of uneven chunks",
}
TAIL = {
    "dlrm": "recommender",
    "sam_decoder": "mask decoder",
    "pointnet": "point clouds",
    "yolo11": "detector",
    "yolo11_qdq": "detector, 8-bit",
    "tasnet": "voice separation",
    "encodec": "audio codec",
    "hifigan": "vocoder",
    "lama": "inpainting, with DFT",
    "gcn": "graph net",
    "mobilevit": "mobile transformer",
    "convnextv2": "convolutional net",
    "deberta": "text encoder",
    "retinanet": "detector, with NMS",
    "mamba2": "state-space model",
    "unet_block": "diffusion",
}
BY_CHANNEL = {"mobilenetv1_qdq": "mobile net, 8-bit by channel"}
KINDS = FLOAT | OTHERS | TINY | SMALL | STRINGS | GROWING | TAIL | BY_CHANNEL

# Each with its repository on the Hugging Face Hub
SEQ2SEQ = {"whisper-tiny": "openai/whisper-tiny", "flan-t5-small": "google/flan-t5-small"}
TRAINABLE = ["trainable_minilm", "trainable_resnet18"]
EMBEDDED = ["minilm", "resnet50"]
CONTEXTS = [f"chat_int4:{tokens}" for tokens in (64, 1500, 4000)]
BATCHES = [f"smollm2:{sequences}" for sequences in range(2, 7)]


def model_of(case: str) -> str:
    return case.partition(":")[0]


def number_of(case: str) -> int:
    return int(case.partition(":")[2] or 0)


def builder_of(model: str) -> str:
    """The script that builds it."""
    if model in TRAINABLE:
        return "zoo_trainable.py"
    if model in SEQ2SEQ:
        return "zoo_seq2seq.py"
    if model in TAIL | BY_CHANNEL:
        return "zoo_tail.py"
    if model in SMALL | STRINGS | GROWING:
        return "zoo_small.py"
    return "zoo_decoders.py" if model == "chat_int4" else "zoo.py"
