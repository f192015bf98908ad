"""Prior boxes: `generators` work out each level's cell and grid, `tiling` lays them out, and
`anchors` readies priors from any source for decoding."""
