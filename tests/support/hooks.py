from promalloc.web.app import create_app


def hookable_app(service, gate=None):
    """Without the shortcut for POST /allocate, so that `before_request` sees every call."""
    app = create_app(service, gate)
    del app.wsgi_app
    return app
