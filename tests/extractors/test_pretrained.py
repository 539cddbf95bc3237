"""Each family's features against its library's own output, with small random weights."""

import io

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from torch_lifelong.core.images import open_image
from torch_lifelong.extractors import HuggingFace
from torch_lifelong.extractors.huggingface import RECIPE
from torch_lifelong.extractors.identity import design_hash
from torch_lifelong.model.persist.serialization import from_config, get_config

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VISION = SMALL | {"image_size": 16, "patch_size": 8}
TOWERS = {"vision_config": VISION, "text_config": SMALL | {"vocab_size": 9}}
STAGES = {"image_size": 16, "patch_size": 2, "depths": [1, 1]}
IMAGES = [
    Image.fromarray(each)
    for each in np.random.default_rng(0).integers(0, 256, (2, 40, 50, 3), np.uint8)
]


def first(model, x, **options):
    return model.base_model(x, **options).last_hidden_state[:, 0]


def pooled(model, x, **options):
    return model(x, **options).pooler_output.flatten(1)


def mean(model, x, **options):
    return model(x, **options).last_hidden_state.mean(1)


def unmasked(model, x, **options):
    model.base_model.embeddings.config.mask_ratio = 0.0
    return first(model, x, **options)


def embedded(model, x, **options):
    return model.get_image_features(x, **options).pooler_output


FAMILIES = {
    "ViTForImageClassification": (VISION, "ViT", first),
    "DeiTForImageClassification": (VISION, "DeiT", first),
    "Dinov2Model": (VISION, "Bit", lambda model, x, **_: pooled(model, x)),
    "BeitModel": (VISION | {"use_absolute_position_embeddings": True}, "Beit", pooled),
    "ViTMAEForPreTraining": (VISION | {"decoder_num_hidden_layers": 1}, "ViT", unmasked),
    "IJepaModel": (VISION, "ViT", mean),
    "SwinModel": (STAGES | {"embed_dim": 8, "num_heads": [1, 1], "window_size": 2}, "ViT", pooled),
    "ConvNextModel": (
        STAGES | {"hidden_sizes": [4, 8], "num_stages": 2},
        "ConvNext",
        lambda model, x, **_: pooled(model, x),
    ),
    "CLIPModel": (TOWERS | {"projection_dim": 5}, "CLIP", embedded),
    "CLIPVisionModelWithProjection": (
        VISION | {"projection_dim": 5},
        "CLIP",
        lambda model, x, **options: model(x, **options).image_embeds,
    ),
    "SiglipModel": (TOWERS, "Siglip", embedded),
}


def reopened(extractor, **changes):
    config = get_config(extractor)
    config["arguments"] |= changes
    twin = from_config(config, trust=False)
    twin.load_state_dict(extractor.state_dict(), strict=not changes)
    return twin


def saved_family(name, folder):
    settings, reader, _ = FAMILIES[name]
    kind, square = getattr(hf, name), {"height": 16, "width": 16}
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    size = {"shortest_edge": 16} if reader in ("CLIP", "Bit", "ConvNext") else square
    processor = getattr(hf, f"{reader}ImageProcessor")(size=size, crop_size=square)
    for part in (model, processor):
        part.save_pretrained(folder)
    return model, processor


@pytest.mark.parametrize("name", FAMILIES)
def test_an_image_model_gives_its_own_features_at_any_size(name, tmp_path):
    model, processor = saved_family(name, tmp_path)
    for size in (None, 32):
        extractor = HuggingFace(str(tmp_path), size)
        x, options = extractor.prepare(IMAGES), {"interpolate_pos_encoding": True} if size else {}
        assert x.shape[2:] == (size or 16,) * 2
        assert size or torch.equal(x, processor(IMAGES, return_tensors="pt").pixel_values)
        assert torch.allclose(extractor(x), FAMILIES[name][2](model, x, **options), atol=1e-5)
        assert torch.equal(extractor(x), reopened(extractor)(x))


def test_a_file_that_records_no_pooling_keeps_the_first_token_and_its_own_cache(tmp_path):
    model, _ = saved_family("CLIPModel", tmp_path)
    new = HuggingFace(str(tmp_path))
    old = reopened(new, files={"items": {k: v for k, v in new.files.items() if k != RECIPE}})
    x = old.prepare(IMAGES)
    assert torch.allclose(old(x), model.vision_model(x).last_hidden_state[:, 0])
    assert all(key.startswith("model.") for key in old.state_dict())
    assert design_hash(old) != design_hash(new) == design_hash(reopened(new))
    assert torch.equal(reopened(old)(x), old(x))


@pytest.mark.parametrize("mode", ["mean", "cls", "max", "lasttoken"])
def test_a_sentence_model_gives_what_its_library_encodes(mode, tiny_models, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    layers = [
        modules.Transformer(str(tiny_models / "text"), max_seq_length=9),
        modules.Pooling(16, mode, include_prompt=mode != "mean"),
        modules.Dense(16, 6),
        modules.Normalize(),
    ]
    prompts = {
        "prompts": {"query": "very good ", "document": "day "},
        "default_prompt_name": "query",
    }
    SentenceTransformer(modules=layers, device="cpu", **prompts).save(
        str(tmp_path), create_model_card=False
    )
    model, texts = SentenceTransformer(str(tmp_path), device="cpu"), ["bad", "good food " * 9, ""]
    for prompt, asked in (
        (None, {}),
        ("document", {"prompt_name": "document"}),
        ("bad ", {"prompt": "bad "}),
    ):
        extractor = reopened(HuggingFace(str(tmp_path), prompt=prompt))
        found = extractor(extractor.prepare(texts)).detach()
        assert np.allclose(found, model.encode(texts, **asked), atol=1e-5)
    plain = HuggingFace(str(tmp_path), pooling="mean")
    assert plain(plain.prepare(texts)).shape == (3, 16)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("f4", 0, 1),
        ("f4", 0, 255),
        ("f4", -1000, 3000),
        ("i4", 0, 255),
        ("i4", 0, 65535),
        ("i4", 0, 2**31 - 1),
        ("u2", 0, 65535),
    ],
)
def test_a_deep_tiff_keeps_its_greys(dtype, low, high, tmp_path):
    Image.fromarray(np.linspace(low, high, 256).reshape(16, 16).astype(dtype)).save(
        tmp_path / "a.tif"
    )
    assert np.allclose(
        np.asarray(open_image(tmp_path / "a.tif"))[..., 0].ravel(), range(256), atol=1
    )


def test_a_pillow_object_is_turned_upright_once():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    IMAGES[0].save(file, "png", exif=exif)
    assert np.array_equal(open_image(open_image(Image.open(file))), np.rot90(IMAGES[0], -1))
