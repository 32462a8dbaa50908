//! The names and strings that hints quote.

use crate::formats::Image;
use crate::names::{demangle, outline};

pub(super) fn short(symbol: &str) -> String {
    outline(&demangle(symbol))
}

pub(super) fn is_identifier(text: &str) -> bool {
    text.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// A C string that reads as words. Tables of small numbers are often printable too.
pub(super) fn string_at<'a>(image: &Image<'a>, address: u64) -> Option<&'a str> {
    const LENGTHS: std::ops::Range<usize> = 4..80;
    let bytes = image.memory.bytes_from(address)?;
    let length = bytes.iter().take(LENGTHS.end).position(|&byte| byte == 0)?;
    let text = str::from_utf8(&bytes[..length]).ok()?.trim();
    let letters = text.bytes().filter(u8::is_ascii_alphabetic).count();
    let mut steps = text
        .as_bytes()
        .windows(2)
        .map(|two| two[0].abs_diff(two[1]));
    let is_words = LENGTHS.contains(&text.len())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_graphic() || byte == b' ')
        && 3 * letters >= 2 * text.len()
        && text.contains(['a', 'e', 'i', 'o', 'u', 'A', 'E', 'I', 'O', 'U'])
        && steps.any(|step| step > 4);
    is_words.then_some(text)
}
