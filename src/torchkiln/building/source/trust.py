"""Tells a pull request's run, whose code nobody has accepted yet, from any other."""

import os

GITHUB_EVENTS = ("pull_request", "pull_request_target", "pull_request_review", "pull_request_review_comment")
# Of GitLab, Jenkins and Azure Pipelines.
SET_FOR_ONE = ("CI_MERGE_REQUEST_IID", "CI_EXTERNAL_PULL_REQUEST_IID", "CHANGE_ID", "SYSTEM_PULLREQUEST_PULLREQUESTID")


def is_pull_request() -> bool:
    return os.environ.get("GITHUB_EVENT_NAME") in GITHUB_EVENTS or any(map(os.environ.get, SET_FOR_ONE))
