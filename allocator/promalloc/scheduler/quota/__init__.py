"""Works out what counts against whose quota, which limits apply, and whether a request keeps to them."""
