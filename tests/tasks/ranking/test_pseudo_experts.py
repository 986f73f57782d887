from statistics import fmean

import pytest

from ecpo_ray.tasks.ranking.aligner import AlignerSettings
from ecpo_ray.tasks.ranking.dataset import load_dataset
from ecpo_ray.tasks.ranking.metrics import window_metrics
from ecpo_ray.tasks.ranking.prepare.noise import Noise
from ecpo_ray.tasks.ranking.prepare.pipeline import prepare_ranking
from ecpo_ray.tasks.ranking.prepare.preset import Overrides
from ecpo_ray.tasks.ranking.pseudo_experts import mine_pseudo_experts
from ecpo_ray.tasks.ranking.rankers import rm_align
from ecpo_ray.tasks.ranking.reward_model import RewardModel, RewardModelSettings, fit_reward_model
from ecpo_ray.tasks.ranking.verifier import VerifierSettings
from tests.handwritten import event, handwritten, save

ALIGNER, VERIFIER = AlignerSettings(), VerifierSettings()

ORLA, BRANT = ("Agent", "orla", [0, 4]), ("Target", "brant", [36, 41])
SCOUTED, RAIDED = event("e1", "PROBE", [5, 12], ORLA), event("e2", "EXECUTE", [29, 35], ORLA, BRANT)


@pytest.mark.parametrize(
    ("events", "mined"),
    [
        ([SCOUTED, RAIDED], True),
        ([SCOUTED, *(event(f"x{n}", "OTHER", [5, 12], ORLA) for n in range(9)), RAIDED], True),
        ([SCOUTED, event("e2", "EXECUTE", [29, 35], ORLA)], True),  # (1 + 1/2) / 2
        ([RAIDED, SCOUTED], False),
        ([SCOUTED, event("e2", "EXECUTE", [29, 35], ("Agent", "brant", [0, 4]), BRANT)], False),
    ],
)
def test_a_pseudo_expert_has_nearly_all_of_an_ordered_chain(tmp_path, events, mined):
    files = handwritten()
    files["traj_pred.jsonl"][0]["events"] = events
    windows = load_dataset(save(tmp_path, files)).split("all")
    assert mine_pseudo_experts(windows, ALIGNER) == {
        "w1": {"orla"} if mined else set(),
        "w2": set(),
    }


@pytest.mark.parametrize("corpus", [pytest.param("casie", marks=pytest.mark.slow), "rams"])
def test_on_real_corpora_pseudo_experts_teach_nearly_as_well_as_labels(corpora, tmp_path, corpus):
    prepare_ranking(corpus, corpora / corpus, tmp_path, 0, Noise(), Overrides())
    data = load_dataset(tmp_path)
    train = data.split("train")
    mined = mine_pseudo_experts(train, ALIGNER)
    right = sum(len(found & data.labels[name]) for name, found in mined.items())
    precision = right / sum(map(len, mined.values()))
    recall = right / sum(len(data.labels[name]) for name in mined)

    models = [fit_reward_model(train, y, RewardModelSettings(), 0) for y in (data.labels, mined)]
    labelled, pseudo, aligned = (
        fmean(
            window_metrics(w, data.labels[w.window_id], rm_align(w, m, VERIFIER), VERIFIER)["ndcg"]
            for w in data.split("dev")
        )
        for m in (*models, RewardModel.label_free(ALIGNER))
    )
    print(f"\n{corpus}: {precision:.2f} {recall:.2f} {labelled:.3f} {pseudo:.3f} {aligned:.3f}")
    assert precision > 0.9
    assert recall > 0.7
    assert pseudo > labelled - 0.03
