import numpy as np
import pytest
from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}


@pytest.fixture
def photos(tmp_path):
    """Three sites with four noisy pictures of each of three colours, in several sizes."""
    random = np.random.default_rng(0)
    for site in ("007", "7", "leeds"):
        for label, colour in COLOURS.items():
            (folder := tmp_path / "photos" / site / label).mkdir(parents=True)
            for number, ending in enumerate(("png", "JPG", "bmp", "webp")):
                noise = random.integers(-25, 25, (30 + 5 * number, 40, 3))
                Image.fromarray((colour + noise).astype(np.uint8)).save(
                    folder / f"{number}.{ending}"
                )
    return tmp_path / "photos"


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Folders with a random text model and a random image model, in Hugging Face's format."""
    import torch
    import transformers as library

    root = tmp_path_factory.mktemp("models")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "food", "day", "very"]
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    torch.manual_seed(0)
    text = library.BertModel(library.BertConfig(vocab_size=len(words), hidden_size=16, **sizes))
    image = library.ViTModel(
        library.ViTConfig(hidden_size=12, image_size=16, patch_size=8, **sizes)
    )
    tokenizer = library.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    processor = library.ViTImageProcessor(size={"height": 16, "width": 16})
    for name, parts in {"text": (text, tokenizer), "image": (image, processor)}.items():
        for part in parts:
            part.save_pretrained(root / name)
    return root
