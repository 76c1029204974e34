"""What `raybatch serve` takes."""

from pydantic import Field, field_validator

from raybatch.job.fields import Home, ModelFields, ResourceFields

KEY_VARIABLE = "RAYBATCH_API_KEY"
SERVER_MODULES = ("fastapi", "uvicorn", "python_multipart", "prometheus_client")
READY = "Ready to serve"  # the start of a line that a client looks for in the log


class ServeOptions(ResourceFields, ModelFields):
    data_dir: Home[str] = Field(min_length=1, description="The folder for the server's database, files and batches.")
    host: str = Field("127.0.0.1", min_length=1, description=f"Any address but loopback needs {KEY_VARIABLE}.")
    port: int = Field(8000, ge=0, le=65535, description="The port; 0 takes a free one.")
    served_model_name: str | None = Field(None, description="The name that clients use for the model.")
    input_root: list[str] = Field([], description="A folder or s3:// prefix below which a batch may name its input.")
    image_origin: list[str] = Field([], description="An origin, such as https://host, from which images are fetched.")
    cors_origin: list[str] = Field([], description="An origin whose web pages may call the server.")
    max_upload_mb: int = Field(200, ge=1, description="The largest file, in MiB.")
    max_body_mb: int = Field(16, ge=1, description="The largest body of any other request, in MiB.")
    max_queue: int = Field(2048, ge=1, description="The most live prompts that run or wait.")
    max_batches: int = Field(100, ge=1, description="The most batches that have not ended.")
    verbose: bool = Field(False, description="Show the logs of Ray and the engine.")

    @field_validator("data_dir")
    @classmethod
    def _on_a_disk(cls, value: str) -> str:
        if "://" in value:
            raise ValueError("it must be a folder on a disk or a volume, since it holds a database")
        return value
