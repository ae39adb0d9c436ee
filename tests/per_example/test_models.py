"""Unmodified models from their own libraries, against a loop over the examples."""

import peft
import pytest
import torch
import transformers as hf
from per_example.looping import check
from torch import nn
from torch.nn import functional as F

WORDS = 50
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
# The second has as many examples as tokens, and as the models' width over their heads.
SHAPES = pytest.mark.parametrize("shape", [(3, 5), (8, 8)], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gpt2(kind=hf.GPT2LMHeadModel):
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return kind(hf.GPT2Config(vocab_size=WORDS, **tokens, **sizes))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=WORDS, num_key_value_heads=1, **SIZES))


def bert(kind=hf.BertForMaskedLM):
    return kind(hf.BertConfig(vocab_size=WORDS, **SIZES))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=WORDS, **sizes))


def lora(**options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, **options)
    return peft.get_peft_model(llama(), config)


def padded(shape):
    tokens = torch.randint(1, WORDS, shape)
    mask = torch.arange(shape[1]) < torch.randint(2, shape[1] + 1, (shape[0], 1))
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


def token_losses(model, shape):
    inputs = padded(shape)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(WORDS, shape)
    logits = model(**inputs).logits
    labels = torch.randint(WORDS, shape).masked_fill(inputs["attention_mask"] == 0, -100)
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return losses.view(shape).mean(1)


def label_losses(logits):
    return F.cross_entropy(logits, torch.randint(2, logits.shape[:1]), reduction="none")


@SHAPES
@pytest.mark.parametrize("make", [gpt2, llama, bert, t5])
def test_language_models(make, shape):
    model = make().train()
    check(model, lambda: token_losses(model, shape), checks=1)


@pytest.mark.parametrize("make", [gpt2, t5])
def test_one_check_serves_other_batch_sizes_and_lengths(make):
    model, shapes = make(), iter([(4, 6), (6, 4), (2, 9), (5, 5)])
    check(model, lambda: token_losses(model, next(shapes)), checks=1, calls=4)


@SHAPES
def test_classifiers_that_read_one_token(shape):
    for model in bert(hf.BertForSequenceClassification), gpt2(hf.GPT2ForSequenceClassification):
        check(model, lambda model=model: label_losses(model(**padded(shape)).logits), checks=1)


@pytest.mark.parametrize("batch", [3, 4, 5])
def test_vit(batch):
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SIZES))
    check(model, lambda: label_losses(model(torch.randn(batch, 3, 8, 8)).logits), checks=1)


def test_lora_is_checked_again_once_its_zeros_have_moved():
    model = lora()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)

    def losses():
        optimizer.step()
        return token_losses(model, (4, 4))

    check(model, losses, checks=2, calls=3)


def test_dora():
    model = lora(use_dora=True, init_lora_weights=False)
    check(model, lambda: token_losses(model, (4, 4)))


def test_checkpointing():
    model = gpt2().train()
    model.activation_checkpointing_enable({"use_reentrant": False})
    check(model, lambda: token_losses(model, (3, 5)), checks=1)


def test_a_mixture_of_experts_is_followed_on_each_call():
    config = hf.MixtralConfig(vocab_size=WORDS, num_key_value_heads=1, num_local_experts=3, **SIZES)
    model = hf.MixtralForCausalLM(config)
    check(model, lambda: token_losses(model, (3, 5)), slow=None, checks=2)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.GroupNorm(2, outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.GroupNorm(2, outputs),
        )
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride), nn.GroupNorm(2, outputs)]
        self.shortcut = nn.Sequential(*shortcut * (stride > 1))

    def forward(self, x):
        out = self.body(x)
        out += self.shortcut(x)
        return out.relu_()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_resnet_with_group_normalisation(memory_format):
    stem = nn.Conv2d(3, 8, 7, 2, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2)
    model = nn.Sequential(*stem, Block(8, 8, 1), Block(8, 16, 2), Block(16, 16, 2), *head)
    model.to(memory_format=memory_format)
    check(model, lambda: label_losses(model(torch.randn(4, 3, 32, 32))), checks=1)


@SHAPES
@pytest.mark.parametrize("batch_first", [False, True])
def test_transformer_encoder(batch_first, shape):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def losses():
        x, hidden = torch.randn(*shape, 16), padded(shape)["attention_mask"] == 0
        out = model(x if batch_first else x.transpose(0, 1), src_key_padding_mask=hidden)
        return label_losses(out.mean(int(batch_first)))

    check(model, losses, checks=1)


@SHAPES
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_recurrent_layers(kind, batch_first, shape):
    model = kind(6, 8, 2, batch_first=batch_first, bidirectional=True, dropout=0.1)

    def losses():
        x = torch.randn(*shape, 6)
        out, last = model(x if batch_first else x.transpose(0, 1))
        last = last[1] if kind is nn.LSTM else last
        return label_losses(out.mean(int(batch_first))) + last.square().sum((0, 2))

    check(model, losses, checks=1)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_packed_sequences_are_followed_on_each_call(kind):
    model = nn.ModuleList([nn.Embedding(WORDS, 6), kind(6, 8, batch_first=True)])
    lengths = iter([[4, 4, 4], [2, 4, 3], [4, 1, 4]])

    def losses():
        words = model[0](torch.randint(WORDS, (3, 4)))
        packed = nn.utils.rnn.pack_padded_sequence(words, next(lengths), True, False)
        return label_losses(nn.utils.rnn.pad_packed_sequence(model[1](packed)[0], True)[0].sum(1))

    check(model, losses, slow=None, checks=3, calls=3)
