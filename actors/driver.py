"""The training algorithm, from the first demonstration to the held-out table."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import aclosing, closing

from actors.cluster import connected
from actors.pipeline import Pipeline
from actors.team import Team, assembled
from ecpo_ray.policy.adapters import Adapter
from ecpo_ray.rl.groups import Sample
from ecpo_ray.rl.kl import adapt_beta
from ecpo_ray.rl.schedule import ExampleOrder, learning_rate
from ecpo_ray.rl.stream import GroupStream
from ecpo_ray.runs.checkpoints import Checkpoint
from ecpo_ray.runs.folder import RunFolder
from ecpo_ray.runs.launch import Plan, plan_launch
from ecpo_ray.runs.outcomes import Outcome, batch_metrics
from ecpo_ray.runs.predicting import predict
from ecpo_ray.runs.preflight import Job
from ecpo_ray.runs.rollouts import write_rollouts
from ecpo_ray.runs.run import SFT, Run
from ecpo_ray.runs.summary import Summary
from ecpo_ray.seeds import derive_seed
from ecpo_ray.tasks.protocol import Prediction

log = logging.getLogger("ecpo_ray.driver")


def train(job: Job, folder: RunFolder, checkpoint: Checkpoint | None) -> Summary:
    with closing(Run(job, folder, checkpoint)) as run, connected() as supply:
        return asyncio.run(_train(run, plan_launch(job.recipe, supply), checkpoint))


async def _train(run: Run, plan: Plan, checkpoint: Checkpoint | None) -> Summary:
    async with assembled(run.job, plan) as team:
        if checkpoint is not None:
            await team.learner.restore(checkpoint.learner)
        elif run.job.model.init_adapter is not None:
            await team.learner.load(Adapter.read(run.job.model.init_adapter))
        run.lap("start")

        if run.progress.stage == "sft":
            await _sft(run, team)
            await _begin_rl(run, team)
        await _rl(run, team)
        return await _test(run, team)


async def _sft(run: Run, team: Team) -> None:
    job, progress, sft = run.job, run.progress, run.job.recipe.sft
    seed = derive_seed(job.recipe.seed, "sft")
    order = ExampleOrder(job.train, seed)

    def demonstrations(step: int) -> list[Sample]:
        places = range((step - 1) * sft.batch_size, step * sft.batch_size)
        posed = (job.problems.pose(order[place], derive_seed(seed, place)) for place in places)
        return [job.problems.demonstration(one) for one in posed]

    with run.stage(job.sft_steps):
        samples = demonstrations(progress.step + 1)
        for step in range(progress.step + 1, job.sft_steps + 1):
            lr = learning_rate(step, job.sft_steps, sft)
            tokens = sum(len(sample.prompt) + len(sample.completion) for sample in samples)
            update, samples = await asyncio.gather(
                team.learner.sft_step(samples, lr, derive_seed(seed, "dropout", step)),
                asyncio.to_thread(demonstrations, step + 1),
            )
            progress.step = step
            speed = tokens / run.lap("sft")
            run.log_step({**update.metrics, "lr": lr, "tokens_per_s": speed}, update.applied)
            if run.checkpoint_due():
                run.save(await team.learner.state())


async def _begin_rl(run: Run, team: Team) -> None:
    await team.learner.begin_rl()
    run.progress.stage, run.progress.step = "rl", 0
    run.save(await team.learner.state())


async def _rl(run: Run, team: Team) -> None:
    recipe, progress, rl = run.job.recipe, run.progress, run.job.recipe.rl
    adapter = await team.learner.adapter()
    if progress.step == 0:
        run.folder.write_adapter(run.folder.sft_adapter, adapter, run.job.model)
    await team.generators.publish(adapter, progress.updates)
    if progress.evaluated is None:
        await _evaluate_on_dev(run, team, adapter)

    launch = Pipeline(run.job, team).launch
    stream = GroupStream(launch, lambda: progress.updates, rl, progress.position)
    with run.stage(rl.steps):
        async with aclosing(stream.batches(rl.steps - progress.step)) as batches:
            async for batch in batches:
                progress.step += 1
                version, beta = progress.updates, progress.beta
                lr = learning_rate(progress.step, rl.steps, rl)

                update = await team.learner.rl_step(batch, rl, beta, lr)
                if update.applied:
                    progress.updates += 1
                    progress.beta = adapt_beta(beta, update.metrics.get("kl", 0.0), rl.kl)
                    adapter = await team.learner.adapter()
                    await team.generators.publish(adapter, progress.updates)

                dropped = {f"dropped_{why}": stream.dropped[why] for why in ("stale", "tied")}
                metrics = batch_metrics(batch, version, run.lap("rl")) | update.metrics | dropped
                run.log_step(metrics | {"kl_beta": beta, "lr": lr}, update.applied)

                progress.position = stream.position
                if progress.step == 1 or progress.step % recipe.rollouts.every == 0:
                    await _store_rollouts(run, team, batch)
                if progress.step % recipe.eval.every == 0:
                    await _evaluate_on_dev(run, team, adapter)
                if run.checkpoint_due() and progress.step < rl.steps:
                    run.save(await team.learner.state())

    if progress.evaluated != progress.step:
        await _evaluate_on_dev(run, team, adapter)
    run.save(await team.learner.state())


async def _test(run: Run, team: Team) -> Summary:
    adapters = {SFT: Adapter.read(run.folder.sft_adapter)}
    if run.best is not None:
        adapters[run.job.task.method] = run.best
    run.folder.write_adapter(run.folder.adapter, run.best or adapters[SFT], run.job.model)

    log.info("Scoring the test split")
    predictions = {}
    for name, adapter in adapters.items():
        await team.generators.publish(adapter, run.progress.updates)
        predictions[name] = await _predict(run, team, "test")
    return run.finish(predictions, team.learner.shares_prompts)


async def _evaluate_on_dev(run: Run, team: Team, adapter: Adapter) -> None:
    run.log_dev(run.job.task.evaluate("dev", await _predict(run, team, "dev")), adapter)


async def _predict(run: Run, team: Team, split: str) -> list[Prediction]:
    job = run.job
    return await predict(job.task, job.held_out[split], job.recipe, team.generators.answers)


async def _store_rollouts(run: Run, team: Team, batch: Sequence[Outcome]) -> None:
    members = await team.generators.pool.wait_all([group.members for group in batch])
    write_rollouts(run.folder, run.progress.step, list(zip(batch, members, strict=True)))
