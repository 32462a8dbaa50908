//! Flame graphs, drawn by inferno in colors that the caller chooses.

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{Options, TextTruncateDirection, from_lines};
use pyo3::prelude::*;

#[pyfunction]
pub fn draw_flame_graph(
    folded: &str,
    colors: Vec<(String, [u8; 3])>,
    unit: String,
) -> PyResult<String> {
    let mut palette = PaletteMap::default();
    for (label, [r, g, b]) in colors {
        palette.insert(label, Color::new(r, g, b));
    }
    let mut options = Options::default();
    options.palette_map = Some(&mut palette);
    options.bgcolors = Some(BackgroundColor::Flat(Color::new(255, 255, 255)));
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.count_name = unit;

    let mut svg = Vec::new();
    from_lines(&mut options, folded.lines(), &mut svg)?;
    Ok(String::from_utf8_lossy(&svg).into_owned())
}
