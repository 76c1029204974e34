"""Checks what a job's pods can reach: their Secrets and volumes, and with those the job's URLs on S3."""

from collections.abc import Iterator

from raybatch import storage
from raybatch.errors import suggest
from raybatch.records import Row
from raybatch.remote.kube import job_secrets, pods, project, store_trial
from raybatch.remote.kube.api import Api, name_of
from raybatch.remote.kube.project import KEY_VARIABLE, values_of
from raybatch.remote.kube.report import Failed, Skipped
from raybatch.remote.submission import Package, environment

_FOR_A_PRIVATE_CA = f"Ask for the store's CA to be added to the ConfigMap {pods.CA_CONFIG_MAPS[-1]}."
_FOR_KEYS = "Give an S3 connection's name as --secrets. 'oc get secrets -l opendatahub.io/dashboard' lists them."


def check_secrets(api: Api, package: Package, rayjob: Row) -> str:
    """Check that the Secrets, ConfigMaps and claims of the pods exist, and that a job on S3 has keys."""
    own = {("secrets", name) for name in job_secrets.names_for(package.submission.id)}
    wanted = sorted({each for pod in pods.templates_of(rayjob).values() for each in _references_of(pod)} - own)
    for kind, name in wanted:
        if not api.get(kind, name):
            nearest = suggest(name, map(name_of, api.all_if_allowed(kind)))
            raise Failed(f"'{name}' is not among the project's {kind}.{nearest}", "Create it, or correct its name.")
    lacks_keys = project.places_on_s3(package) and KEY_VARIABLE not in _heads_variables(api, package, rayjob)
    if lacks_keys and not project.has_a_clouds_role(api, rayjob):
        raise Failed("The job uses S3, and its pods would have no keys.", _FOR_KEYS)
    return f"Found {', '.join(name for _, name in wanted)}." if wanted else "The job names none."


def check_places(api: Api, package: Package, rayjob: Row) -> str:
    """Check that the output outlasts its pod, and that the pods' keys can use the job's URLs on S3."""
    output = package.submission.output
    places = project.places_on_s3(package)
    if output and "://" not in output and not pods.outlasts_its_pod(rayjob, output):
        raise Failed(f"{output} is a path on a pod, and would be lost with it.", "Use s3://, or --volumes.")
    if not places:
        raise Skipped(f"{output} can be tried only on the cluster." if output else "Give a job, or --output.")
    variables = _heads_variables(api, package, rayjob)
    if KEY_VARIABLE not in variables:
        raise Skipped("It needs the pods' keys.")
    where = storage.s3_endpoint(variables) or "Amazon S3"
    if cause := store_trial.failure_with(api, variables, places):
        remedy = f"Check the name, and that the Secret's keys may use it at {where}."
        raise Failed(cause, _FOR_A_PRIVATE_CA if "CERTIFICATE_VERIFY_FAILED" in cause else remedy)
    fields = ", ".join(dict.fromkeys(field for field, _ in places))
    return f"The pods' keys and CAs serve the job's {fields}, at {where}."


def _references_of(pod: Row) -> Iterator[tuple[str, str]]:
    """Yield the kind and name of each Secret, ConfigMap and volume claim that a pod requires."""
    yield from (("secrets", each["name"]) for each in pod["spec"].get("imagePullSecrets", ()))
    sources = list(pod["spec"].get("volumes", ()))
    for container in pods.containers_of(pod):
        sources += container.get("envFrom", ())
        sources += [each.get("valueFrom", {}) for each in container.get("env", ())]
    for key, reference in (each for source in sources for each in source.items()):
        if key.startswith(("secret", "configMap", "persistentVolumeClaim")) and not reference.get("optional"):
            kind = key.removesuffix("Ref").removesuffix("Key").lower() + "s"
            yield kind, reference.get("name") or reference.get("secretName") or reference.get("claimName", "")


def _heads_variables(api: Api, package: Package, rayjob: Row) -> dict[str, str]:
    ray = pods.head_of(rayjob)["containers"][0]
    return _variables_of(api, ray) | environment(package.submission.env)


def _variables_of(api: Api, container: Row) -> dict[str, str]:
    """Return a container's environment variables, as far as their Secrets and ConfigMaps exist."""

    def values(reference: Row, is_secret: bool) -> dict[str, str]:
        found = api.get("secrets" if is_secret else "configmaps", reference["name"]) or {}
        return values_of(found) if is_secret else dict(found.get("data", {}))

    variables: dict[str, str] = {}
    for source in container.get("envFrom", ()):
        given = values(source.get("secretRef") or source["configMapRef"], "secretRef" in source)
        variables |= {source.get("prefix", "") + name: value for name, value in given.items()}
    for each in container.get("env", ()):
        source = each.get("valueFrom", {})
        if reference := source.get("secretKeyRef") or source.get("configMapKeyRef"):
            variables[each["name"]] = values(reference, "secretKeyRef" in source).get(reference["key"], "")
        elif "value" in each:
            variables[each["name"]] = each["value"]
    return variables
