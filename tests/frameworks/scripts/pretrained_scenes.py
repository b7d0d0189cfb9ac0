"""A script that calls save_pretrained. All weights of a model have one value, its generation."""

import glob
import hashlib
import importlib.util
import itertools
import json
import logging
import os
import shutil
import signal
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import moments
import safetensors.torch
import scenes
import torch
import torch.distributed as dist
import transformers
from transformers import GPT2Config, GPT2LMHeadModel

HAS_ALL = importlib.util.find_spec("diffusers") is not None
if HAS_ALL:
    import diffusers
    import peft

SHARDS = {"max_shard_size": "400KB"}
OTHERS = ("tokenizer.json", "train.log", ".git/HEAD", "checkpoint-2/optimizer.pt")
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # or a forked child may hang


def filled(model, value):
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


def language_model(value, width=128):
    sizes = {"vocab_size": 500, "n_positions": 8, "n_embd": width, "n_layer": 1, "n_head": 1}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, generation=value)
    return filled(GPT2LMHeadModel(config), value)


def denoiser(value):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    options = {"block_out_channels": [32], "layers_per_block": 1, "add_attention": False}
    return filled(diffusers.UNet2DModel(sample_size=value, **blocks, **options), value)


def pipeline(value):
    encoder = filled(diffusers.VQModel(block_out_channels=[32], sample_size=value), value)
    return diffusers.LDMPipeline(encoder, denoiser(value), diffusers.DDIMScheduler(value))


def adapters(value):
    def config():
        return peft.LoraConfig(r=256, lora_alpha=value, fan_in_fan_out=True)

    model = peft.get_peft_model(language_model(0), config())
    model.add_adapter("second", config())
    return filled(model, value)


def values(*models):
    return {int(each.flatten()[0]) for model in models for each in model.parameters()}


def in_language_model(folder):
    model = GPT2LMHeadModel.from_pretrained(folder)
    return values(model) | {model.config.generation}


def in_denoiser(folder):
    model = diffusers.UNet2DModel.from_pretrained(folder)
    return values(model) | {model.config.sample_size}


def in_pipeline(folder):
    loaded = diffusers.LDMPipeline.from_pretrained(folder)
    return values(loaded.unet, loaded.vqvae) | {loaded.scheduler.config.num_train_timesteps}


def in_adapters(folder):
    model = peft.PeftModel.from_pretrained(language_model(0), folder)
    model.load_adapter(f"{folder}/second", "second")
    weights = {int(p[0, 0]) for name, p in model.named_parameters() if "lora" in name}
    return weights | {config.lora_alpha for config in model.peft_config.values()}


KINDS = {"transformers": (language_model, SHARDS, in_language_model)}
if HAS_ALL:
    KINDS |= {
        "diffusers": (denoiser, {"max_shard_size": "200KB"}, in_denoiser),
        "pipeline": (pipeline, {}, in_pipeline),
        "peft": (adapters, {}, in_adapters),
    }


def save(kind, value, folder, **options):
    make, usual, _ = KINDS[kind]
    return make(value).save_pretrained(folder, **(usual | options))


def loaded(kind, folder):
    try:
        found = KINDS[kind][2](str(folder))
    except Exception:
        return "refused"
    return {(1,): "old", (2,): "new"}.get(tuple(found), "mix")


def add_others(folder):
    for name in OTHERS:
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")


def has_others(folder):
    return all(Path(folder, name).read_text() == "mine" for name in OTHERS)


def listing(folder):
    """Each file's contents. An archive's bytes are not those of torch.save."""

    def digest(path):
        if path.suffix == ".bin":
            return scenes.digest(torch.load(path).values())
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]

    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {
        str(path.relative_to(folder)): digest(path)
        for path in files
        if ".suresave-" not in str(path) and "failed-save" not in str(path)
    }


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def after_first_file(action):
    """Acts between two files of weights."""
    calls, stock = itertools.count(1), safetensors.torch.save_file

    def save_file(*args, **kwargs):
        if next(calls) == 2:
            action()
        return stock(*args, **kwargs)

    safetensors.torch.save_file = transformers.modeling_utils.safe_save_file = save_file
    if HAS_ALL:
        peft.peft_model.safe_save_file = save_file


def in_child(work):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        work()
        os._exit(0)
    except Exception as error:
        scenes.say(f"RAISED {error}")
    finally:
        os._exit(1)


def meet(fault, folder):
    for kind in KINDS:
        save(kind, 1, path := f"{folder}/{kind}")
        add_others(path)

        def work(kind=kind, path=path):
            after_first_file(fault)
            save(kind, 2, path)

        code = in_child(work)
        scenes.report(**{kind: [code, loaded(kind, path), has_others(path)]})
        shutil.rmtree(folder)
        with suppress(FileNotFoundError):
            os.unlink(f"{os.path.dirname(os.path.abspath(folder))}/filler")


def killed(folder):
    meet(lambda: os.kill(os.getpid(), signal.SIGKILL), folder)


def full_disk(folder):
    meet(lambda: scenes.fill_disk(folder), folder)


def kill_at_each_moment(kind, folder):
    """What a reader without suresave finds after each kill, and then what this process does."""
    save(kind, 1, folder)
    add_others(folder)
    model, options, outcomes, known = KINDS[kind][0](2), KINDS[kind][1], [], {}

    def as_seen_without_suresave():
        if (key := json.dumps(listing(folder))) not in known:
            with tempfile.TemporaryDirectory() as copy:
                shutil.copytree(folder, f"{copy}/m", ignore=shutil.ignore_patterns(".suresave-*"))
                known[key] = loaded(kind, f"{copy}/m")
        return known[key]

    with tempfile.TemporaryDirectory() as backup:
        shutil.copytree(folder, backup, dirs_exist_ok=True)
        for number in itertools.count(1, 3):
            work = lambda: model.save_pretrained(folder, **options)  # noqa: E731
            code = moments._in_child(work, number, lambda: moments.kill(folder))
            seen = as_seen_without_suresave()
            repaired = loaded(kind, folder) if seen == "refused" else seen
            outcomes.append([seen, repaired, has_others(folder)])
            for path in [*Path(folder).iterdir(), *Path(folder).parent.glob(".suresave-*")]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            shutil.copytree(backup, folder, dirs_exist_ok=True)
            if code == moments.NOT_MET:
                break
    return outcomes


def at_any_moment(folder):
    scenes.report(outcomes=kill_at_each_moment("pipeline", f"{folder}/model"))


def at_any_moment_in_a_mount(folder):
    scenes.report(outcomes=kill_at_each_moment("transformers", folder))


def files(folder):
    """Second saves of all sorts, for a comparison with stock's."""
    few = {"max_shard_size": "600KB"}
    cases = {kind: (kind, {}, {}) for kind in KINDS} | {
        "fewer_shards": ("transformers", {}, few),
        "to_one_file": ("transformers", {}, {"max_shard_size": "1GB"}),
        "variant": ("transformers", {}, {"variant": "fp32"}),
        "over_a_variant": ("transformers", {"variant": "fp32"}, {}),
        "not_main": ("transformers", {}, {"is_main_process": False, **few}),
    }
    as_bin = {"safe_serialization": False}
    if HAS_ALL:
        cases |= {
            "denoiser_to_one_file": ("diffusers", {}, {"max_shard_size": "1GB"}),
            "denoiser_to_shards": ("diffusers", {"max_shard_size": "1GB"}, {}),
            "denoiser_over_a_variant": ("diffusers", {"variant": "ema"}, {}),
            "pipeline_in_shards": ("pipeline", {"max_shard_size": "100KB"}, SHARDS),
            "pipeline_as_bin": ("pipeline", as_bin, as_bin),
            "one_adapter": ("peft", {}, {"selected_adapters": ["second"]}),
        }
    else:
        own = {"save_function": lambda state, path: torch.save(state, path), **as_bin}
        cases["own_function"] = ("transformers", own, own | few)
    for name, (kind, first, second) in cases.items():
        save(kind, 1, path := Path(folder, name), **first)
        add_others(path)
        with open(path / "README.md", "a") as card:
            card.write("\nTrained by me.\n")
        with open(path / "train.log", "a") as log:
            result = save(kind, 2, path, **second)
            log.write(" still")
        scenes.report(**{name: [result, listing(path), sorted(os.listdir(path))]})
    scenes.report(beside=sorted(os.listdir(folder)))


def places(folder):
    save("transformers", 1, real := os.path.abspath(f"{folder}/real"))
    os.symlink("real", f"{folder}/link")
    save("transformers", 2, f"{folder}/link/")
    scenes.report(link=[os.path.islink(f"{folder}/link"), loaded("transformers", real)])

    save("transformers", 1, real)
    mapped = GPT2LMHeadModel.from_pretrained(real)
    mapped.save_pretrained(real, max_shard_size="600KB")
    scenes.report(mapped=[sorted(values(mapped)), loaded("transformers", real)])

    Path(file := f"{folder}/file").write_text("mine")
    for kind, path in itertools.product(KINDS, (file, f"{file}/below")):
        try:
            outcome = save(kind, 1, path)
        except Exception as error:
            outcome = repr(error)
        scenes.report(**{f"{kind} {path}": [outcome, Path(file).read_text()]})

    logger, messages = logging.getLogger("transformers"), []
    with mock.patch.object(logger.handlers[0], "emit", lambda r: messages.append(r.getMessage())):
        logger.setLevel(logging.INFO)
        save("transformers", 2, f"{folder}/logged")
        logger.setLevel(logging.WARNING)
    scenes.report(logged=[each for each in messages if "logged" in each])


def working_directory(folder):
    save("transformers", 1, folder)
    back = os.getcwd()
    os.chdir(folder)
    try:
        save("transformers", 2, ".")
    finally:
        scenes.report(model=loaded("transformers", "."), names=sorted(os.listdir()))
        os.chdir(back)


def shards_over_one_file(folder):
    language_model(1).save_pretrained(folder)
    save("transformers", 2, folder)
    scenes.report(model=loaded("transformers", folder), names=sorted(os.listdir(folder)))


def pushed(folder):
    """To a stand-in for the Hub's client."""
    uploads = []

    def create_commit(*_, repo_id, operations, **options):
        paths = sorted(each.path_or_fileobj for each in operations)
        uploads.append([repo_id, paths, all(map(os.path.isfile, paths))])

    def upload_folder(*_, repo_id, folder_path, **options):
        uploads.append([repo_id, folder_path, listing(folder_path)])

    def create_repo(*args, **options):
        return SimpleNamespace(repo_id=options.get("repo_id") or args[-1])

    stand_ins = {f.__name__: f for f in (create_commit, upload_folder, create_repo)}
    owners = [huggingface_hub.HfApi, transformers.utils.hub]
    if HAS_ALL:
        owners += [diffusers.utils.hub_utils, diffusers.models.modeling_utils]
        owners += [diffusers.pipelines.pipeline_utils]
    for owner, name in itertools.product(owners, stand_ins):
        if hasattr(owner, name):
            mock.patch.object(owner, name, stand_ins[name]).start()
    card = mock.patch.object(huggingface_hub.ModelCard, "load").start()
    card.side_effect = lambda *args, **options: huggingface_hub.ModelCard("---\ntags: []\n---\n")
    try:
        for kind in KINDS.keys() - {"peft"}:
            save(kind, 1, f"{folder}/real-{kind}")
            add_others(f"{folder}/real-{kind}")
            os.symlink(f"real-{kind}", f"{folder}/{kind}")
            save(kind, 2, f"{folder}/{kind}", push_to_hub=True)
            scenes.report(**{kind: uploads.pop()})
        card.side_effect = ConnectionError("the Hub is down")
        try:
            save("transformers", 2, f"{folder}/offline", push_to_hub=True)
        except ConnectionError:
            scenes.report(offline=loaded("transformers", f"{folder}/offline"))
    finally:
        mock.patch.stopall()


def one_copy(folder):
    """There is room for the largest file beside the old model, which is all that stock needs."""
    save("transformers", 1, folder)
    scenes.fill_disk(folder, leaving_bytes=600_000)
    try:
        save("transformers", 2, folder)
    finally:
        scenes.report(model=loaded("transformers", folder))


def larger_than_the_disk(folder):
    save("transformers", 1, folder)
    scenes.fill_disk(folder, leaving_bytes=600_000)
    try:
        language_model(2, width=180).save_pretrained(folder, **SHARDS)
    finally:
        scenes.report(model=loaded("transformers", folder))


def full_at_the_index(folder):
    """The library takes the tensors out of the state that it is given."""
    save("transformers", 1, folder)
    model, dumps, calls = language_model(2), json.dumps, itertools.count()

    def fill_and_dump(value, **options):
        if "weight_map" in value and not next(calls):
            scenes.fill_disk(folder)
        return dumps(value, **options)

    with mock.patch.object(json, "dumps", fill_and_dump):
        model.save_pretrained(folder, state_dict=model.state_dict(), **SHARDS)
    scenes.report(model=loaded("transformers", folder))


def twice(folder):
    for value in (1, 2):
        save("pipeline", value, folder)
    scenes.report(size=size_of(folder))


def under_trainers(folder):
    import hf_scenes

    trainer = hf_scenes.trainer_for(folder, max_steps=2)
    trainer.train()
    for _ in range(2):
        trainer.save_model()
    accelerator = trainer.accelerator

    def save_models(models, weights, path):
        save("transformers", 2, f"{path}/inside")
        save("transformers", 2, f"{folder}/outside")

    accelerator.register_save_state_pre_hook(save_models)
    accelerator.save_state(f"{folder}/state")
    scenes.report(names=sorted(glob.glob("**", root_dir=folder, recursive=True)))
    scenes.report(hidden=glob.glob(f"{folder}/**/.suresave*", recursive=True))


def beside_a_trainer(folder):
    """A thread begins its save before the Trainer's, and ends it in the middle of that."""
    import hf_scenes

    model, has_begun, may_end = language_model(2), threading.Event(), threading.Event()
    state = model.state_dict()
    model.state_dict = lambda: (has_begun.set(), may_end.wait(), state)[-1]
    thread = threading.Thread(target=model.save_pretrained, args=[f"{folder}/export"])

    def let_it_end():
        may_end.set()
        thread.join()

    thread.start()
    has_begun.wait()
    hf_scenes.trainer_for(
        folder, max_steps=4, step=4, action=let_it_end, save_total_limit=1
    ).train()
    scenes.report(
        names=sorted(os.listdir(folder)), model=loaded("transformers", f"{folder}/export")
    )


def deleted_first(folder):
    for name, delete in (
        ("tree", shutil.rmtree),
        ("files", lambda path: [os.remove(each) for each in glob.glob(f"{path}/model*")]),
    ):
        save("transformers", 1, path := f"{folder}/{name}")
        delete(path)
        save("transformers", 2, path)
        scenes.report(**{name: [loaded("transformers", path), listing(path)]})


def on_ranks(folder):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    ways = {
        "flagged": lambda kind, path: save(kind, 2, path, is_main_process=rank == 0),
        "by_all": lambda kind, path: save(kind, 2, path),
        "by_rank_0": lambda kind, path: rank or save(kind, 2, path),
    }
    for (way, work), kind in itertools.product(ways.items(), KINDS):
        path = f"{folder}/{way}-{kind}"
        if rank == 0:
            save(kind, 1, path)
            add_others(path)
        dist.barrier()
        work(kind, path)
        dist.barrier()
        scenes.report(**{f"{way} {kind}": [loaded(kind, path), has_others(path)]})
    crowded = os.path.abspath("small/model")  # on a disk with room for two copies, but not three
    for name, options in (("flagged", {"is_main_process": rank == 0}), ("by_all", {})):
        if rank == 0:
            Path("small/filler").unlink(missing_ok=True)
            save("diffusers", 1, crowded)
            add_others(crowded)
            scenes.fill_disk(crowded, leaving_bytes=int(1.7 * size_of(crowded)))
        dist.barrier()
        model = denoiser(2)
        state = model.state_dict()
        if rank:
            while not glob.glob("small/.suresave-*.staged"):
                time.sleep(0.01)
        model.state_dict = lambda state=state: (dist.barrier(), state)[-1]  # as under FSDP
        model.save_pretrained(crowded, max_shard_size="100KB", **options)
        dist.barrier()
        scenes.report(**{f"crowded {name}": [loaded("diffusers", crowded), has_others(crowded)]})
    if rank == 1:
        save("transformers", 2, f"{folder}/by_rank_1")
    dist.barrier()
    scenes.report(hidden=glob.glob(f"{folder}/**/.suresave*", recursive=True))
    dist.destroy_process_group()


if __name__ == "__main__":
    scenes.play(globals())
