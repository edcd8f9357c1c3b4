"""Fetches four published models as ONNX files, each with calibration and held-out samples.

    make published                      # everything, into build/models
    python tools/published_models.py FOLDER [minilm resnet18 dinov2 whisper]

It needs the network and the packages that the Makefile installs, and does not import npu_sim. Model NAME
gives NAME.onnx, NAME_calibration.npz and NAME_test.npz. The two sets share no sentence and no photograph.
"""

import argparse
import itertools
import shutil
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

SENTENCES = Path(__file__).with_name("published_sentences.txt").read_text(encoding="utf-8").splitlines()
TOKENS = 32
OPSET = 17
# Photographs that scikit-image ships in its wheel.
PHOTOGRAPHS = {
    "calibration": ("astronaut", "coffee", "rocket", "camera", "hubble_deep_field", "brick", "coins", "text"),
    "test": ("chelsea", "stereo_motorcycle", "immunohistochemistry", "grass"),
}
IMAGE_SIDE = 224
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
VOICES = {"calibration": "ljspeech", "test": "john"}
SPEECH_RATE = 16_000
# Whisper pads each clip with silence to 30 s, so short and long clips give different activations.
SENTENCES_IN_CLIPS = {"calibration": (1, 8, 3, 5, 2, 7, 4, 6), "test": (6, 1, 3, 8)}

Arrays = dict[str, np.ndarray]


def minilm(folder: Path) -> dict[str, Arrays]:
    from tokenizers import Tokenizer

    repository = "Xenova/all-MiniLM-L6-v2"
    for source, name in (("model.onnx", "minilm.onnx"), ("model_quantized.onnx", "minilm_int8.onnx")):
        shutil.copyfile(hf_hub_download(repository, f"onnx/{source}"), folder / name)
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        split: {
            name: np.array([[getattr(each, field)] for each in tokenizer.encode_batch(sentences)], np.int64)
            for name, field in fields.items()
        }
        for split, sentences in _sentences().items()
    }


def resnet18(folder: Path) -> dict[str, Arrays]:
    from safetensors.torch import load_file

    samples = {split: {"image": _crops(names)} for split, names in PHOTOGRAPHS.items()}
    model = _resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    _export(model, samples["test"], "logits", folder / "resnet18.onnx")
    return samples


def dinov2(folder: Path) -> dict[str, Arrays]:
    from transformers import AutoModel

    samples = {split: {"pixel_values": _crops(names)} for split, names in PHOTOGRAPHS.items()}
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    _export(_last_hidden_state(model), samples["test"], "last_hidden_state", folder / "dinov2.onnx")
    return samples


def whisper(folder: Path) -> dict[str, Arrays]:
    from transformers import WhisperFeatureExtractor, WhisperModel

    repository = "openai/whisper-tiny"
    extractor = WhisperFeatureExtractor.from_pretrained(repository)
    samples = {}
    for split, sentences in _sentences().items():
        features = extractor(_clips(split, sentences), sampling_rate=SPEECH_RATE, return_tensors="np")
        samples[split] = {"input_features": features.input_features[:, None].astype(np.float32)}
    encoder = WhisperModel.from_pretrained(repository).encoder
    _export(_last_hidden_state(encoder), samples["test"], "last_hidden_state", folder / "whisper.onnx")
    return samples


def _sentences() -> dict[str, list[str]]:
    """Every third sentence is held out."""
    return {"calibration": [s for at, s in enumerate(SENTENCES) if at % 3 != 2], "test": SENTENCES[2::3]}


def _crops(names: Sequence[str]) -> np.ndarray:
    """Two seeded square crops of each photograph, normalised as for ImageNet: [samples, 1, 3, side, side]."""
    from skimage import color, data, transform

    rng, crops = np.random.default_rng(0), []
    for share in (0.9, 0.55):
        for name in names:
            photograph = getattr(data, name)()
            photograph = photograph[0] if isinstance(photograph, tuple) else photograph
            photograph = color.gray2rgb(photograph) if photograph.ndim == 2 else photograph
            side = int(share * min(photograph.shape[:2]))
            top, left = (rng.integers(extent - side + 1) for extent in photograph.shape[:2])
            crop = transform.resize(photograph[top : top + side, left : left + side], (IMAGE_SIDE,) * 2)
            crops.append(((crop - IMAGENET_MEAN) / IMAGENET_DEVIATION).transpose(2, 0, 1)[None])
    return np.array(crops, np.float32)


def _clips(split: str, sentences: Sequence[str]) -> list[np.ndarray]:
    """Synthesised speech over faint noise, in another voice for each split."""
    from piper import PiperVoice, SynthesisConfig
    from scipy.signal import resample_poly

    stem = "en/en_US/{0}/medium/en_US-{0}-medium".format(VOICES[split])
    voice = PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", stem + end) for end in (".onnx", ".onnx.json"))
    )
    repeatable = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    spoken = [
        np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(sentence, repeatable)])
        for sentence in sentences[:12]
    ]
    rng, clips = np.random.default_rng(0), []
    for count in SENTENCES_IN_CLIPS[split]:
        speech = np.concatenate([spoken[at] for at in rng.permutation(len(spoken))[:count]])
        speech = resample_poly(speech, SPEECH_RATE, voice.config.sample_rate) * rng.uniform(0.2, 0.9)
        clips.append(speech + rng.normal(0, 1e-3, speech.size))
    return clips


def _resnet18() -> object:
    """ResNet-18 under timm's names. timm itself imports torchvision, which needs CUDA's torch."""
    from torch import Tensor, nn

    class Block(nn.Module):
        def __init__(self, before: int, after: int) -> None:
            super().__init__()
            stride = after // before
            self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
            self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
            shortcut = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
            self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

        def forward(self, x: Tensor) -> Tensor:
            return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()

    layers = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        act1=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for at, (before, after) in enumerate(itertools.pairwise((64, 64, 128, 256, 512)), start=1):
        layers[f"layer{at}"] = nn.Sequential(Block(before, after), Block(after, after))
    layers.update(global_pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    return nn.Sequential(layers)


def _last_hidden_state(model: object) -> object:
    import torch

    class LastHiddenState(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x).last_hidden_state

    return LastHiddenState()


def _export(model: object, samples: Arrays, output: str, path: Path) -> None:
    import torch

    example = tuple(torch.from_numpy(values[0]) for values in samples.values())
    names = {"input_names": list(samples), "output_names": [output]}
    with torch.no_grad():
        torch.onnx.export(model.eval(), example, path, opset_version=OPSET, dynamo=False, **names)


MODELS = {fetch.__name__: fetch for fetch in (minilm, resnet18, dinov2, whisper)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"{', '.join(MODELS)}; default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or MODELS:
        for split, arrays in MODELS[name](arguments.folder).items():
            np.savez(arguments.folder / f"{name}_{split}.npz", **arrays)
        print(f"Wrote {arguments.folder / name}.onnx and its samples", flush=True)


if __name__ == "__main__":
    main()
