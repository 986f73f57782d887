import shlex

import jsonschema
import pytest
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.cluster_files.shipped import (
    SECONDS_TO_SAVE,
    assert_runs_on,
    example,
    read_yaml,
    recipe_of,
    start_options,
)


@pytest.fixture
def config():
    """With Ray's defaults filled in, as `ray up` does before it turns to AWS."""
    return prepare_config(read_yaml("aws.yaml"))


def test_rays_schema_accepts_the_file(config):
    validate_config(config)


def test_rays_schema_refuses_a_misspelt_key(config):
    config["available_node_types"]["cpu"]["label"] = {"pool": "cpu"}
    with pytest.raises(jsonschema.ValidationError, match="'label'"):
        validate_config(config)


def test_the_example_job_fits_the_node_types(config):
    assert_runs_on(recipe_of(example("aws.yaml", "-- ecpo")), config)


def test_no_default_installs_anything_over_the_image(config):
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []


def test_the_head_wants_a_token_and_gives_a_stopped_job_time(config):
    variable, ray, start, *words = shlex.split(config["head_start_ray_commands"][-1])
    assert (ray, start) == ("ray", "start")
    assert int(variable.removeprefix("RAY_JOB_STOP_WAIT_TIME_S=")) >= SECONDS_TO_SAVE
    head = start_options(words)
    assert config["auth_mode"] == "token"
    assert head["disable_usage_stats"]
    assert head["autoscaling_config"]
    worker = start_options(shlex.split(config["worker_start_ray_commands"][-1])[2:])
    assert worker["address"] == f"$RAY_HEAD_IP:{head['port']}"
