"""Scripts for the frameworks' subclasses: `library_scripts.py KIND [kill]` saves weights.pt."""

import os
import sys

import faults
import torch

KIND, KILLS = sys.argv[1], "kill" in sys.argv
del sys.argv[1:]
RANK = int(os.environ.get("RANK", 0))
WORDS = [" ".join(f"word {n * k % 7}" for k in range(2 + n % 4)) for n in range(22)]
OPTIONS = {"output_dir": "out", "per_device_train_batch_size": 2, "use_cpu": True, "max_steps": 8}
OPTIONS |= {"gradient_accumulation_steps": 2, "learning_rate": 0.01, "logging_steps": 1}
OPTIONS |= {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4}


def kill_at(step):
    if KILLS and step == 5 and RANK == 0 and faults.first_time("step"):
        faults.inflict("kill")


def finish(model):
    state = {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v
        for k, v in model.state_dict().items()
    }
    if RANK == 0:
        torch.save(state, "weights.pt")


def train(trainer):
    import transformers

    class Killer(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **more):
            kill_at(state.global_step)

    trainer.add_callback(Killer)
    trainer.train()
    finish(trainer.model)


def gpt(vocabulary):
    from transformers import GPT2Config, GPT2LMHeadModel

    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=vocabulary, n_embd=8, n_layer=2, n_head=2, **rates)
    )


def seq2seq():
    import transformers as t

    tokenizer = t.AutoTokenizer.from_pretrained("google-t5/t5-small")
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    model = t.T5ForConditionalGeneration(
        t.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    )
    rows = [dict(tokenizer(text, text_target=text[::-1])) for text in WORDS]
    trainer = t.Seq2SeqTrainer(
        model,
        t.Seq2SeqTrainingArguments(predict_with_generate=True, generation_max_length=4, **OPTIONS),
        t.DataCollatorForSeq2Seq(tokenizer, model),
        rows,
        rows[:4],
        compute_metrics=lambda found: {"length": float((found.predictions > 0).sum())},
    )
    train(trainer)


def sft():
    import datasets
    import peft
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    rows = datasets.Dataset.from_dict({"text": WORDS})
    trainer = trl.SFTTrainer(
        gpt(len(tokenizer)),
        trl.SFTConfig(bf16=False, **OPTIONS),
        train_dataset=rows,
        eval_dataset=rows.select(range(4)),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
    )
    train(trainer)


def streamed():
    import datasets
    import transformers as t

    rows = [{"input_ids": [n % 7, n % 5, 3], "labels": [n % 7, n % 5, 3]} for n in range(64)]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset(4).shuffle(3, buffer_size=8)
    train(
        t.Trainer(
            gpt(8), t.TrainingArguments(dataloader_num_workers=1, **OPTIONS), None, stream, rows[:4]
        )
    )


def fsdp():
    """Accelerate shards only on an accelerator, so the CPU is made to count as one."""
    import accelerate
    import transformers as t

    rows = [{"input_ids": [n % 7, n % 5, 3], "labels": [n % 7, n % 5, 3]} for n in range(22)]
    config = {
        "version": 2,
        "cpu_ram_efficient_loading": False,
        "state_dict_type": "FULL_STATE_DICT",
    }
    arguments = t.TrainingArguments(fsdp=True, fsdp_config=config, **OPTIONS)
    accelerate.PartialState._shared_state["distributed_type"] = accelerate.DistributedType.MULTI_GPU
    trainer = t.Trainer(gpt(8), arguments, None, rows, rows[:4])
    train(trainer)
    assert hasattr(next(trainer.model.parameters()), "full_tensor")


def regression():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, rate: float = 0.1):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Linear(3, 1)

        def training_step(self, x):
            kill_at(self.global_step)
            return (self.net(x) - 1).square().mean()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.arange(60.0).view(20, 3) / 60, 4)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.rate, 0.9)

    return Model


def with_hydra():
    import hydra
    import lightning
    from hydra.core.config_store import ConfigStore

    ConfigStore.instance().store("config", {"rate": 0.1})
    sys.argv.append("rate=0.05")

    @hydra.main(None, "config", version_base=None)
    def main(config):
        lightning.Trainer(max_steps=8).fit(model := regression()(config.rate))
        finish(model)

    main()


def with_cli():
    from lightning.pytorch.cli import LightningCLI

    arguments = ["fit", "--seed_everything=0", "--trainer.max_steps=8", "--model.rate=0.05"]
    finish(LightningCLI(regression(), args=arguments).model)


torch.manual_seed(0)
globals()[KIND]()
