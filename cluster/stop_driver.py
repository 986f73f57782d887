"""The head pod's preStop hook: have each running job save and exit while Ray is still up.

`ray job stop` would leave the job STOPPED, which KubeRay counts as complete. A driver that is
signalled directly exits with 143, so the job is FAILED and KubeRay may try it again.
"""

from contextlib import suppress

import psutil
import ray
from ray.job_submission import JobStatus, JobSubmissionClient, JobType


def local_drivers() -> list[int]:
    """A job that has not yet joined the cluster has no driver on record, and nothing to save."""
    with ray.init("auto", logging_level="ERROR"):
        return [
            int(job.driver_info.pid)
            for job in JobSubmissionClient().list_jobs()
            if (job.type, job.status) == (JobType.SUBMISSION, JobStatus.RUNNING)
            and job.driver_info is not None
            and job.driver_info.node_ip_address == ray.util.get_node_ip_address()
        ]


def main() -> None:
    signalled = []
    for pid in local_drivers():
        with suppress(psutil.NoSuchProcess):
            driver = psutil.Process(pid)
            driver.terminate()
            signalled.append(driver)
    psutil.wait_procs(signalled)  # the pod's grace period is the deadline


if __name__ == "__main__":
    main()
