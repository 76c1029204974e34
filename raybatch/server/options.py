"""The options of `raybatch serve`."""

from pydantic import field_validator

from raybatch.job.fields import ModelFields, ResourceFields, UserPath, flag

KEY_VARIABLE = "RAYBATCH_API_KEY"
SERVER_MODULES = ("fastapi", "uvicorn", "python_multipart", "prometheus_client")
READY = "Ready to serve"  # the start of a line that a client looks for in the log


class ServeOptions(ResourceFields, ModelFields):
    """The fields of a server: those of its model, and its address, data folder and limits."""

    data_dir: UserPath[str] = flag(..., "The folder for the server's database, files and batches.", min_length=1)
    host: str = flag("127.0.0.1", f"Any address but loopback needs {KEY_VARIABLE}.", min_length=1)
    port: int = flag(8000, "The port; 0 takes a free one.", ge=0, le=65535)
    served_model_name: str | None = flag(None, "The name that clients use for the model.")
    input_root: list[str] = flag([], "A folder or s3:// prefix below which a batch may name its input.")
    image_origin: list[str] = flag([], "An origin, such as https://host, from which images are fetched.")
    cors_origin: list[str] = flag([], "An origin whose web pages may call the server.")
    max_upload_mb: int = flag(200, "The largest file, in MiB.", ge=1)
    max_body_mb: int = flag(16, "The largest body of any other request, in MiB.", ge=1)
    max_queue: int = flag(2048, "The most live prompts that run or wait.", ge=1)
    max_batches: int = flag(100, "The most batches that have not ended.", ge=1)
    verbose: bool = flag(False, "Show the logs of Ray and the engine.")

    @field_validator("data_dir")
    @classmethod
    def _on_a_disk(cls, value: str) -> str:
        if "://" in value:
            raise ValueError("it must be a folder on a disk or a volume, since it holds a database")
        return value
