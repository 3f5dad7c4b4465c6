import base64
import json
import os

import pytest
import yaml

from cake.batch.kubernetes.plan import PodPlan
from tests.support.user import API_KEY

URL = "https://forge.example/api.git"
FLAGS = ("--kubernetes", "--pod-image", "cake.example/cake:1", "--secret", "keys")


def dry_run(tasks, *flags):
    done = tasks.run(*FLAGS, "--dry-run", *flags)
    return done, list(yaml.safe_load_all(done.stdout))


def test_the_pods_are_confined_and_no_key_or_task_text_is_in_their_spec(tasks, user, model):
    model.url = "https://me:url-password@llm.example/v1?key=query-key"
    user.use_model(model, provider_headers={"x-token": "header-key", "x-title": "Ours"})
    text = "echo $(CAKE_INDEX) `id`"
    login = "https://ada:repo-token@forge.example/api.git"
    tasks.write(a={"run": text, "repo": login}, b={"run": "true", "repo": URL})
    done, (claim, plan, job) = dry_run(tasks, "--set", "models.scripted.provider_headers.b=set-key")
    for key in (API_KEY, "url-password", "query-key", "header-key", "repo-token", "set-key"):
        assert key not in done.stdout + done.stderr
    assert "MODEL_SCRIPTED_URL, MODEL_SCRIPTED_X_TOKEN" in done.stderr
    assert text in plan["data"]["plan.json"] and "Ours" in plan["data"]["plan.json"]
    assert "`id`" not in json.dumps(job) and not tasks.out.exists()

    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    assert (job["spec"]["completionMode"], job["spec"]["completions"]) == ("Indexed", 2)
    pod = job["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert pod["automountServiceAccountToken"] is False
    assert pod.keys().isdisjoint({"hostNetwork", "hostUsers", "affinity"})
    assert pod["securityContext"]["runAsNonRoot"] is True
    assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert container["securityContext"] == {
        "privileged": False,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }
    assert container["resources"]["limits"].keys() >= {"cpu", "memory"}
    assert container["volumeMounts"][0]["subPathExpr"] == "$(CAKE_JOB)/$(CAKE_INDEX)"


def test_a_gateways_address_goes_with_its_key_when_no_model_is_configured(tasks, user):
    (user.config / "settings.toml").unlink()
    tasks.write(a={"run": "true", "repo": URL})
    gateways = {"ANTHROPIC_BASE_URL": "https://a.example", "OPENAI_BASE_URL": "https://k@o.example"}
    printed = tasks.run(*FLAGS, "--dry-run", env=gateways).stdout
    plan = json.loads(list(yaml.safe_load_all(printed))[1]["data"]["plan.json"])
    assert plan["variables"] == gateways | {"OPENAI_BASE_URL": {"from_secret": "OPENAI_BASE_URL"}}


@pytest.mark.parametrize(("host", "warned"), [("127.0.0.1", True), ("o.example", False)])
def test_a_gateway_on_this_machine_gets_a_warning(tasks, user, host, warned):
    (user.config / "settings.toml").unlink()
    tasks.write(a={"run": "true", "repo": URL})
    done = tasks.run(*FLAGS, "--dry-run", env={"OPENAI_BASE_URL": f"http://{host}/v1"})
    assert ("which is the pod itself" in done.stderr) == warned


def test_a_large_file_is_cut_to_sizes_that_kubectl_applies(tasks, user, tmp_path):
    texts = [os.urandom(50_000).hex() for _ in range(4)]
    tasks.write(**{f"t{n}": {"run": text, "repo": URL} for n, text in enumerate(texts)})
    user.configure(kubernetes={"access_mode": "ReadWriteOnce", "limits": {"cpu": 4}})
    _, (_, *maps, job) = dry_run(tasks)
    assert len(maps) > 1 and max(len(json.dumps(each)) for each in maps) < 256 << 10
    for each in maps:
        for name, data in each["binaryData"].items():
            (tmp_path / name).write_bytes(base64.b64decode(data))
    assert [task.task for task in PodPlan.read(tmp_path).tasks] == [f"RUN {text}" for text in texts]
    pod = job["spec"]["template"]["spec"]
    assert len(pod["volumes"][1]["projected"]["sources"]) == len(maps)
    assert "podAffinity" in pod["affinity"]
    assert pod["containers"][0]["resources"]["limits"]["cpu"] == "4"


@pytest.mark.parametrize(
    ("line", "flags", "words"),
    [
        ({"repo": "project"}, FLAGS, "tasks.jsonl:1: a pod cannot reach this machine's folders"),
        ({"run": f"use {API_KEY}"}, FLAGS, "holds one of your keys"),
        ({}, FLAGS[:3], "need SCRIPTED_API_KEY from a Secret"),
        ({}, FLAGS[:1], "--pod-image"),
        ({}, ("--dry-run",), "need --kubernetes"),
        ({}, (*FLAGS, "--set", "kubernetes.pod.automountServiceAccountToken=true"), "cake sets"),
        ({}, FLAGS, "no usable kubeconfig"),
    ],
)
def test_what_cannot_run_is_refused_before_any_request(tasks, user, line, flags, words):
    tasks.write(a={"run": "true", "repo": URL} | line)
    told = tasks.run(*flags, expect=3, env={"KUBECONFIG": str(user.home / "absent")}).stderr
    assert words in told and API_KEY not in told
