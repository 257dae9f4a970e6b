"""OpenAI's HTTP API, on Starlette and uvicorn. It only translates."""
